{{- if include "conceptserve.ownRedis" . }}
{{- $name := include "conceptserve.name" . }}
{{- $labels := include "conceptserve.labels" (list . "redis") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-redis
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "conceptserve.pod" . | nindent 6 }}
      containers:
        - name: redis
          image: {{ .Values.redis.image }}
          command: [redis-server, --save, "", --requirepass, $(PASSWORD)]
          args: [--maxmemory, {{ .Values.redis.maxMemory | quote }}, --maxmemory-policy, allkeys-lru]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: { name: {{ $name }}, key: redis-password }
          ports:
            - { name: redis, containerPort: 6379 }
          readinessProbe:
            tcpSocket: { port: redis }
          resources: {{ toJson .Values.redis.resources }}
          {{- include "conceptserve.confined" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-redis
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - { name: redis, port: 6379 }
{{- end }}
