# Only this namespace's pods, and KubeRay's operator, may connect to anything here.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: virtex
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {port: 8265, protocol: TCP}
