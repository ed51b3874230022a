{{- define "conceptserve.name" -}}
{{- $name := contains "conceptserve" .Release.Name | ternary .Release.Name (printf "%s-conceptserve" .Release.Name) -}}
{{- $name | trunc 48 | trimSuffix "-" -}}
{{- end -}}

{{/* Takes a list: the root context and a component. */}}
{{- define "conceptserve.labels" -}}
app.kubernetes.io/name: conceptserve
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "conceptserve.ownRedis" -}}
{{- if and .Values.redis.enabled (not .Values.redis.externalSecret) }}true{{ end -}}
{{- end -}}

{{- define "conceptserve.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  fsGroup: 65534
  seccompProfile: { type: RuntimeDefault }
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
{{- end -}}

{{- define "conceptserve.placement" -}}
serviceAccountName: {{ .Values.serviceAccountName | quote }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
affinity: {{ toJson .Values.affinity }}
{{- end -}}

{{- define "conceptserve.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end -}}

{{/* Takes a list: the root context and the resources. */}}
{{- define "conceptserve.container" -}}
{{- $root := first . -}}
{{- $resources := deepCopy (last .) -}}
{{- if $root.Values.gpus -}}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $root.Values.gpus)) -}}
{{- end -}}
image: "{{ $root.Values.image.repository }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}"
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
envFrom: {{ toJson $root.Values.envFrom }}
resources: {{ toJson $resources }}
{{ include "conceptserve.confined" $root }}
{{- end -}}

{{/* Takes a list: the root context and a dict of variables. The user's `env` overrides them. */}}
{{- define "conceptserve.env" -}}
{{- $variables := deepCopy (last .) -}}
{{- range (first .).Values.env }}
{{- $_ := unset $variables .name }}
{{- end }}
{{- range $name, $value := $variables }}
- name: {{ $name }}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
{{- end }}
{{- range (first .).Values.env }}
- {{ toJson . }}
{{- end }}
{{- end -}}
