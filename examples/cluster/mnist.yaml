# Trains examples/mnist on two pods, with one rank in each. Push the Dockerfile's image to your
# registry, put its name below, and then:
#
#     kubectl create secret generic mnist --from-literal=secret="$(openssl rand -hex 16)"
#     kubectl apply -f examples/cluster/mnist.yaml
#     kubectl logs -f -l job-name=mnist

# A headless Service gives pod N the name mnist-N.mnist.
apiVersion: v1
kind: Service
metadata:
  name: mnist
spec:
  clusterIP: None
  # Otherwise a readiness probe would hide rank 0 while it waits for the others.
  publishNotReadyAddresses: true
  selector:
    job-name: mnist
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mnist
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: mnist
spec:
  completionMode: Indexed
  # These two and HALAY_SIZE must be equal.
  completions: 2
  parallelism: 2
  # One failure restarts every rank, and each restart counts.
  backoffLimit: 20
  # No pod is replaced while it still runs, so no two have the same rank.
  podReplacementPolicy: Failed
  template:
    spec:
      subdomain: mnist
      # When one rank fails, all do. They meet again, and resume from the last checkpoint.
      restartPolicy: OnFailure
      # HALAY_STOP_GRACE is 60 s, and does not count the time that a checkpoint takes.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
      containers:
        - name: rank
          image: halay-mnist
          command: [run-mnist]
          args: [--data, /usr/share/datasets/fashion-mnist, --checkpoint, /checkpoints]
          env:
            - name: HALAY_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: HALAY_SIZE
              value: "2"
            - name: HALAY_COORDINATOR
              value: mnist-0.mnist:29300
            - name: HALAY_SECRET
              valueFrom:
                secretKeyRef: { name: mnist, key: secret }
          resources:
            requests: { cpu: "1", memory: 512Mi }
          volumeMounts:
            - { name: checkpoints, mountPath: /checkpoints }
      volumes:
        - name: checkpoints
          persistentVolumeClaim: { claimName: mnist }
