{{- if .Values.networkPolicy.enabled }}
{{- $name := include "conceptserve.name" . }}
{{- $servers := include "conceptserve.labels" (list . "server") }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
spec:
  podSelector:
    matchLabels: {{- $servers | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.from }}
      ports: [{ port: 8080 }, { port: 50051 }]
{{- if include "conceptserve.ownRedis" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-redis
spec:
  podSelector:
    matchLabels: {{- include "conceptserve.labels" (list . "redis") | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- $servers | nindent 14 }}
      ports: [{ port: 6379 }]
{{- end }}
{{- end }}
