# The jobs that wait in Kueue's queue. List others of ../jobs here to queue them too.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../jobs/pretrain]
components: [admission]
