{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "sandmount.serverMetadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "sandmount.serverLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: http }]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
---
# The pod's network is the sidecar's. A workload has a network of its own, and gets out only through the sidecar,
# which applies the sandbox's rules. This is a second fence around both.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "sandmount.sandboxMetadata" . | nindent 2 }}
  annotations:
    # The sandboxes outlive the release.
    helm.sh/resource-policy: keep
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/managed-by: sandmount
      app.kubernetes.io/component: sandbox
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{ port: 7077 }]
      from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: {{ .Release.Namespace | quote }} }
          podSelector:
            matchLabels:
              {{- include "sandmount.serverLabels" . | nindent 14 }}
  egress:
    # Clusters differ in where their DNS is.
    - ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
        - ipBlock: { cidr: "2000::/3" }
    {{- range .Values.allowEndpoints }}
    {{- if regexMatch `^\d+(\.\d+){3}(/\d+)?(:\d+)?$` . }}
    {{- $parts := splitList ":" . }}
    - to: [{ ipBlock: { cidr: {{ first $parts }}{{ if not (contains "/" .) }}/32{{ end }} } }]
      {{- range rest $parts }}
      ports: [{ port: {{ . }} }]
      {{- end }}
    {{- end }}
    {{- end }}
    {{- with .Values.networkPolicy.egress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
