# One run of `ballast launch`, which needs no Service and no rights in the cluster. Copy it, set the
# name, the image, the claim and the words after `launch`, and `kubectl create -f` it.
apiVersion: batch/v1
kind: Job
metadata:
  name: first
  # For Kueue, which suspends the Job until it has room:
  # labels: {kueue.x-k8s.io/queue-name: my-queue}
  # annotations: {kueue.x-k8s.io/job-min-parallelism: "2"}
spec:
  # The nodes. With no `completions`, it may be changed at any time, and the Job ends with the run.
  parallelism: 4
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
      # The pod was asked to stop, and the job is not over.
      - {action: Ignore, onExitCodes: {operator: In, values: [75]}}
      # The job has failed, after Ballast's own restarts.
      - {action: FailJob, onExitCodes: {operator: In, values: [1, 2]}}
  # For pods that are killed, or whose node is of no use.
  backoffLimit: 50
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      # It must cover a step and a save, and be longer than `--grace`, which is 120.
      terminationGracePeriodSeconds: 140
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: launch
          image: registry.example.com/ballast:with-our-code
          args: [ballast, launch, --dir=/runs/first, --set, training.replicas=32, --, python, train.py]
          resources:
            limits: {nvidia.com/gpu: 8}
            requests: {cpu: 32, memory: 256Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # ReadWriteMany, and writable by user 10001. With --dir=s3://... there is no need for it.
        - {name: runs, persistentVolumeClaim: {claimName: runs}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
