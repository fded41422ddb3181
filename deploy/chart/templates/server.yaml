{{- $server := .Values.server }}
{{- $drainSeconds := 8 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "sandmount.serverMetadata" . | nindent 2 }}
spec:
  replicas: {{ $server.replicas }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 100% }
  selector:
    matchLabels:
      {{- include "sandmount.serverLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "sandmount.serverLabels" . | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum .Values.config }}
        {{- with $server.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "sandmount.name" . }}
      # They would add variables that start with SANDMOUNT_.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $drainSeconds $server.graceSeconds 5 }}
      imagePullSecrets: {{ toJson $server.imagePullSecrets }}
      nodeSelector: {{ toJson $server.nodeSelector }}
      tolerations: {{ toJson $server.tolerations }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "sandmount.serverLabels" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: server
          image: {{ required "set image to the one that you built from deploy/Containerfile" .Values.image | quote }}
          imagePullPolicy: IfNotPresent
          command: [sandmount]
          args:
            - --config=/etc/sandmount/config.toml
            - serve
            - --listen=0.0.0.0:5555
            - --allow-provider=kubernetes
            # The quota does that, exactly and with no request.
            - --max-sandboxes=0
            - --grace={{ $server.graceSeconds }}s
            {{- range .Values.allowEndpoints }}
            - {{ print "--allow-endpoint=" . | quote }}
            {{- end }}
            {{- range $server.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - { name: HOME, value: /tmp }
            - name: SANDMOUNT_API_KEY
              valueFrom:
                secretKeyRef: { name: {{ include "sandmount.apiKeySecret" . | quote }}, key: api-key }
            {{- include "sandmount.settings" . | nindent 12 }}
            {{- with $server.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          envFrom: {{ toJson $server.envFrom }}
          ports:
            - { name: http, containerPort: 5555 }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Connections keep coming until every node has taken the pod out of the Service.
            preStop:
              sleep: { seconds: {{ $drainSeconds }} }
          resources: {{ toJson $server.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - { name: config, mountPath: /etc/sandmount, readOnly: true }
            - { name: scratch, mountPath: /tmp }
      volumes:
        - name: config
          secret: { secretName: {{ include "sandmount.name" . }}-config, defaultMode: 0440 }
        - name: scratch
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "sandmount.serverMetadata" . | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  # A streamed command's input and signals must reach the replica that streams it.
  sessionAffinity: ClientIP
  selector:
    {{- include "sandmount.serverLabels" . | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.service.port }}, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "sandmount.serverMetadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "sandmount.serverLabels" . | nindent 6 }}
