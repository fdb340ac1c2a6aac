from pipeline.cluster.inspection import RayCluster  # noqa: F401
