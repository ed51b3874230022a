{{- $name := include "conceptserve.name" . }}
{{- $labels := include "conceptserve.labels" (list . "server") }}
{{- $tls := .Values.tls.existingSecret }}
{{- $scheme := empty $tls | ternary "HTTP" "HTTPS" }}
{{- $settings := dict "host" "0.0.0.0" "backend" .Values.backend "drain_delay" 5 "timeout" 60 }}
{{- if eq .Values.bundle.source "volume" }}
{{- $_ := set $settings "bundles" (printf "default=/bundles/%s" .Values.bundle.path) }}
{{- else if eq .Values.bundle.source "url" }}
{{- $_ := set $settings "bundles" (printf "default=%s" .Values.bundle.url) }}
{{- else if .Values.bundle.path }}
{{- $_ := set $settings "bundles" (printf "default=%s" .Values.bundle.path) }}
{{- end }}
{{- if $tls }}
{{- $settings = merge $settings (dict "tls_cert" "/tls/tls.crt" "tls_key" "/tls/tls.key") }}
{{- end }}
{{- if .Values.gpus }}
{{- /* With "auto", a pod that cannot use its GPU would quietly run on the CPU. */}}
{{- $_ := set $settings "device" "cuda" }}
{{- end }}
{{- range $key, $value := .Values.settings }}
{{- $_ := set $settings $key $value }}
{{- end }}
{{- $variables := dict }}
{{- range $key, $value := $settings }}
{{- $_ := set $variables (printf "CONCEPTSERVE_%s" (upper $key)) $value }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "conceptserve.pod" . | nindent 6 }}
      {{- include "conceptserve.placement" . | nindent 6 }}
      # The pause container then reaps the workers of a TorchServe that was killed.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: {{ add $settings.drain_delay $settings.timeout 10 }}
      containers:
        - name: conceptserve
          {{- include "conceptserve.container" (list . .Values.resources) | nindent 10 }}
          args: [serve]
          ports:
            - { name: http, containerPort: 8080 }
            - { name: grpc, containerPort: 50051 }
          env:
            - name: CONCEPTSERVE_API_KEYS
              valueFrom:
                secretKeyRef: { name: {{ .Values.auth.existingSecret | default $name }}, key: api-keys }
            {{- if .Values.redis.externalSecret }}
            - name: CONCEPTSERVE_REDIS
              valueFrom:
                secretKeyRef: { name: {{ .Values.redis.externalSecret }}, key: url }
            {{- else if .Values.redis.enabled }}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: { name: {{ $name }}, key: redis-password }
            - name: CONCEPTSERVE_REDIS
              value: redis://:$(REDIS_PASSWORD)@{{ $name }}-redis:6379
            {{- end }}
            {{- include "conceptserve.env" (list . $variables) | trim | nindent 12 }}
          startupProbe:
            httpGet: { path: /readyz, port: http, scheme: {{ $scheme }} }
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /readyz, port: http, scheme: {{ $scheme }} }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: { path: /healthz, port: http, scheme: {{ $scheme }} }
            periodSeconds: 10
            timeoutSeconds: 5
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            {{- if eq .Values.bundle.source "volume" }}
            - { name: bundles, mountPath: /bundles, readOnly: true }
            {{- end }}
            {{- if $tls }}
            - { name: tls, mountPath: /tls, readOnly: true }
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: { sizeLimit: {{ .Values.temporarySpace }} }
        {{- if eq .Values.bundle.source "volume" }}
        - name: bundles
          persistentVolumeClaim: { claimName: {{ .Values.bundle.claim }}, readOnly: true }
        {{- end }}
        {{- if $tls }}
        - name: tls
          secret: { secretName: {{ $tls }} }
        {{- end }}
