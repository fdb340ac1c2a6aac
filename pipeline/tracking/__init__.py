"""Views of what storage records: MLflow, and the report. The only importer of mlflow."""
