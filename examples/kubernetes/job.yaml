# One run inside a cluster. Set the image, the server's URL and the bucket; see docs/install.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tokenrig-plan
data:
  plan.yaml: |
    target:
      url: http://my-model:8000
    workload:
      input_tokens: 1024
      output_tokens: uniform:100,300
    load:
      concurrency: [8, 32, 128]
      duration: 2m
    checks:
      - ttft.p99 < 2s
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tokenrig
spec:
  backoffLimit: 0  # a failed check is an answer, not a reason to load the server again
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # after SIGTERM, to write the report and upload it
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tokenrig
          image: registry.example.com/tokenrig:latest  # built with --build-arg EXTRAS=cloud
          args: [run, /etc/tokenrig/plan.yaml, --workers, "3", --out, "s3://my-bucket/runs/$(POD_NAME)"]
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: TOKENRIG_API_KEY
              valueFrom:
                secretKeyRef: {name: tokenrig, key: api-key}
          envFrom:
            - secretRef: {name: tokenrig-s3}
          resources:
            # A core for each worker and one more. No CPU limit: throttling would stall the client in mid-stream.
            requests: {cpu: "4", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: plan, mountPath: /etc/tokenrig, readOnly: true}
      volumes:
        - name: plan
          configMap: {name: tokenrig-plan}
