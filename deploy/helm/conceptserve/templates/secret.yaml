{{- $name := include "conceptserve.name" . }}
{{- /* An upgrade keeps what the first install generated. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "conceptserve.labels" (list . "server") | nindent 4 }}
data:
  redis-password: {{ get $kept "redis-password" | default (randAlphaNum 32 | b64enc) }}
  {{- if not .Values.auth.existingSecret }}
  api-keys: {{ get $kept "api-keys" | default (randAlphaNum 32 | b64enc) }}
  {{- end }}
