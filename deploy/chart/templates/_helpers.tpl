{{- define "sandmount.name" -}}
{{- ternary .Release.Name (print .Release.Name "-sandmount") (contains "sandmount" .Release.Name) -}}
{{- end }}

{{- define "sandmount.sandboxNamespace" -}}
{{- $namespace := .Values.sandboxes.namespace | default (print .Release.Namespace "-sandboxes") -}}
{{- if eq $namespace .Release.Namespace -}}
{{- fail "sandboxes.namespace must not be the release's: the server can read and delete every Secret in it" -}}
{{- end -}}
{{- $namespace -}}
{{- end }}

{{- define "sandmount.apiKeySecret" -}}
{{- .Values.apiKeySecret | default (print (include "sandmount.name" .) "-api-key") -}}
{{- end }}

{{- define "sandmount.serverLabels" -}}
app.kubernetes.io/name: sandmount
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: server
{{- end }}

{{- define "sandmount.labels" -}}
labels:
  app.kubernetes.io/name: sandmount
  app.kubernetes.io/instance: {{ .Release.Name | quote }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The metadata of an object beside the server, and of one beside the sandboxes. */}}
{{- define "sandmount.serverMetadata" -}}
name: {{ include "sandmount.name" . }}
namespace: {{ .Release.Namespace | quote }}
{{ include "sandmount.labels" . }}
{{- end }}

{{- define "sandmount.sandboxMetadata" -}}
name: {{ include "sandmount.name" . }}
namespace: {{ include "sandmount.sandboxNamespace" . | quote }}
{{ include "sandmount.labels" . }}
{{- end }}

{{/* The provider's settings. An empty one is passed too, or sandboxes would keep what it was before. */}}
{{- define "sandmount.settings" -}}
{{- $sandboxes := .Values.sandboxes -}}
{{- $selectors := list -}}
{{- range $label, $value := $sandboxes.nodeSelector -}}
{{- $selectors = append $selectors (print $label "=" $value) -}}
{{- end -}}
{{- $settings := dict
  "NAMESPACE" (include "sandmount.sandboxNamespace" .)
  "SIDECAR_IMAGE" .Values.image
  "IMAGE" $sandboxes.image
  "ALLOW_IMAGES" (join "," $sandboxes.allowImages)
  "IMAGE_PULL_SECRET" $sandboxes.imagePullSecret
  "STORAGE" $sandboxes.storage
  "STORAGE_CLASS" $sandboxes.storageClass
  "RUNTIME_CLASS" $sandboxes.runtimeClass
  "NODE_SELECTOR" (join "," $selectors)
  "TOLERATIONS" (join "," $sandboxes.tolerations)
  "SCHEDULE_TIMEOUT" $sandboxes.scheduleTimeout
-}}
- { name: SANDMOUNT_PROVIDER, value: kubernetes }
{{- range $name, $value := $settings }}
- { name: SANDMOUNT_KUBE_{{ $name }}, value: {{ quote $value }} }
{{- end }}
{{- end }}
