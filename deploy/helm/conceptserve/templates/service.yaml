{{- $labels := include "conceptserve.labels" (list . "server") }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "conceptserve.name" . }}
  labels: {{- $labels | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - { name: http, port: 8080, targetPort: http }
    - { name: grpc, port: 50051, targetPort: grpc }
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "conceptserve.name" . }}
  labels: {{ toJson .Values.serviceMonitor.labels }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if .Values.tls.existingSecret }}
      scheme: https
      tlsConfig: {{ toJson .Values.serviceMonitor.tlsConfig }}
      {{- end }}
{{- end }}
