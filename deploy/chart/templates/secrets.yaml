apiVersion: v1
kind: Secret
metadata:
  name: {{ include "sandmount.name" . }}-config
  namespace: {{ .Release.Namespace | quote }}
  {{- include "sandmount.labels" . | nindent 2 }}
data:
  config.toml: {{ b64enc .Values.config | quote }}
{{- if not .Values.apiKeySecret }}
{{- $name := include "sandmount.apiKeySecret" . }}
{{- $stored := lookup "v1" "Secret" .Release.Namespace $name | dig "data" "api-key" "" }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  {{- include "sandmount.labels" . | nindent 2 }}
data:
  api-key: {{ $stored | default (print "sm_" (randBytes 32 | sha256sum | trunc 48) | b64enc) | quote }}
{{- end }}
