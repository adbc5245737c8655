{{- $pools := dict }}
{{- include "berth.pools" (dict "values" .Values "into" $pools) }}
{{- range $name, $pool := $pools }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "berth.name" $name }}
  namespace: {{ quote $.Release.Namespace }}
  labels:
    {{- include "berth.labels" . | nindent 4 }}
{{- /* As bytes, so that a file arrives in whichever encoding it was saved. */}}
{{- $data := dict }}
{{- range $key, $content := $pool.files }}
  {{- if $content }}
    {{- $_ := set $data (printf "%s.json" (replace "switch" "Switch" $key)) (b64enc $content) }}
  {{- end }}
{{- end }}
{{- with $data }}
binaryData:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
