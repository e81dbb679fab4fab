{{- define "pd-router.name" -}}
{{- ternary .Release.Name (printf "%s-pd-router" .Release.Name) (contains "pd-router" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "pd-router.selector" -}}
app.kubernetes.io/name: pd-router
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "pd-router.labels" -}}
{{ include "pd-router.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "pd-router.metadata" -}}
name: {{ include "pd-router.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "pd-router.labels" . | nindent 2 }}
{{- end }}

{{/* Not empty if pods are watched. */}}
{{- define "pd-router.watches" -}}
{{- with .Values.discovery }}{{ or .prefillSelector .decodeSelector .engineSelector .replicaSelector "" }}{{ end -}}
{{- end }}

{{- define "pd-router.config" -}}
{{- $own := dict "port" 30000 "prometheus_port" 29000 "health_check_port" 29000 }}
{{- $_ := set $own "shutdown_delay_secs" .Values.drain.delaySeconds }}
{{- $_ := set $own "shutdown_grace_period_secs" .Values.drain.graceSeconds }}
{{- with .Values.discovery }}
{{- if and .replicaSelector .prefillSelector .decodeSelector }}{{ fail "discovery.replicaSelector needs prefillSelector and decodeSelector set to \"\"" }}{{ end }}
{{- $_ := set $own "service_discovery_namespace" (.namespace | default $.Release.Namespace) }}
{{- $_ := set $own "service_discovery_port" .port }}
{{- $selectors := dict "prefill_selector" .prefillSelector "decode_selector" .decodeSelector "engine_selector" .engineSelector "selector" .replicaSelector }}
{{- range $name, $labels := $selectors }}{{ $_ := set $own $name ($labels | default nil) }}{{ end }}
{{- end }}
{{- range $name, $value := .Values.settings }}
{{- if hasKey $own $name }}{{ fail (printf "settings.%s is set by the chart; see discovery, drain and service in values.yaml" $name) }}{{ end }}
{{- $_ := set $own $name $value }}
{{- end }}
{{- toYaml $own }}
{{- end }}
