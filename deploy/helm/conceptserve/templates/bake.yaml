{{- if .Values.bake.enabled }}
{{- $labels := include "conceptserve.labels" (list . "bake") }}
{{- $command := empty .Values.gpus | ternary (list "bake") (list "bake" "--device" "cuda") }}
{{- $variables := dict "CONCEPTSERVE_CACHE_DIR" "/data/.conceptserve" "HF_HUB_OFFLINE" "0" }}
{{- $used := pick .Values "bake" "image" "env" "envFrom" "gpus" "serviceAccountName" "nodeSelector" "tolerations" "affinity" }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, so other settings make another one.
  name: {{ include "conceptserve.name" . }}-bake-{{ toJson $used | sha256sum | trunc 8 }}
  labels: {{- $labels | nindent 4 }}
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "conceptserve.pod" . | nindent 6 }}
      {{- include "conceptserve.placement" . | nindent 6 }}
      restartPolicy: OnFailure
      containers:
        - name: bake
          {{- include "conceptserve.container" (list . .Values.bake.resources) | nindent 10 }}
          args: {{ concat $command .Values.bake.args | toJson }}
          workingDir: /data
          env:
            {{- include "conceptserve.env" (list . $variables) | trim | nindent 12 }}
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: data, mountPath: /data }
      volumes:
        - { name: tmp, emptyDir: {} }
        - name: data
          {{- if .Values.bake.claim }}
          persistentVolumeClaim: { claimName: {{ .Values.bake.claim }} }
          {{- else }}
          emptyDir: {}
          {{- end }}
{{- end }}
