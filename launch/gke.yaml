# Pre-training on a v5e-16 node pool: four hosts of four chips. Replace IMAGE, BUCKET and SERVICE_ACCOUNT.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: jaxdialog
  annotations:
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  failurePolicy: # When one pod ends badly all restart together, except after a mistake (status 1).
    maxRestarts: 50
    rules:
      - {name: mistake, action: FailJobSet, onJobFailureReasons: [PodFailurePolicy]}
  replicatedJobs:
    - name: slice
      template:
        spec:
          parallelism: 4
          completions: 4
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - {action: FailJob, onExitCodes: {operator: In, values: [1]}}
          template:
            spec:
              restartPolicy: Never
              serviceAccountName: SERVICE_ACCOUNT
              terminationGracePeriodSeconds: 300
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
                cloud.google.com/gke-tpu-topology: 4x4
              containers:
                - name: train
                  image: IMAGE
                  args:
                    - train
                    - --config=configs/pretrain_en.py:lm12
                    - --config.data.path=gs://BUCKET/text
                    - --config.train.batch_size=512
                    - --workdir=gs://BUCKET/runs/pretrain_en-lm12
                  env:
                    - {name: JAXDIALOG_CLUSTER, value: tpu}
                    - {name: JAXDIALOG_EXPECT, value: "tpu:16"}
                    - {name: JAXDIALOG_CACHE, value: "gs://BUCKET/cache"}
                  resources:
                    limits:
                      google.com/tpu: 4
