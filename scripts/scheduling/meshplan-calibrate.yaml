# Set the image, and a nodeSelector where the cluster has several kinds of GPU. Then:
#   kubectl create secret generic meshplan --from-literal=db=postgresql://USER:PASSWORD@HOST/DATABASE
#   kubectl apply -f meshplan-calibrate.yaml
# The job fails with code 4 while a table that is far from the last waits for --accept.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: meshplan-calibrate
spec:
  schedule: "17 3 * * *"
  concurrencyPolicy: Forbid # meshplan's own lock does not reach from one pod to another
  jobTemplate:
    spec:
      activeDeadlineSeconds: 3600
      backoffLimit: 1
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: calibrate
              image: your-image-with-meshplan # pip install 'meshplan[gpu,postgres]', and a C compiler for Triton
              command: ["sh", "-c", "meshplan calibrate --if-older-than 7d --fail-if-waiting && meshplan replan"]
              env:
                - name: MESHPLAN_DB
                  valueFrom:
                    secretKeyRef: { name: meshplan, key: db }
              resources:
                requests: { cpu: "4", memory: 16Gi }
                limits: { nvidia.com/gpu: 1, memory: 16Gi }
