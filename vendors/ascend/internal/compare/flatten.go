package compare

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"
)

// flatten opens up the JSON in values, and in its strings, so that each plain
// value has a key of its own. It leaves out times and what depends on them.
func flatten(data map[string]string) map[string]string {
	flat := map[string]string{}
	for key, text := range data {
		walk(flat, key, text)
	}
	return flat
}

func walk(flat map[string]string, path string, value any) {
	switch value := value.(type) {
	case map[string]any:
		for key, inner := range value {
			if !slices.Contains([]string{"UpdateTime", "CheckCode", "fault_time", "upgrade_time"}, key) {
				walk(flat, path+" > "+key, inner)
			}
		}
	case []any:
		for i, inner := range value {
			key := strconv.Itoa(i)
			// One fault more or less must not make all later ones differ.
			if fault, _ := inner.(map[string]any); fault["npu_name"] != nil {
				key = fmt.Sprint(fault["npu_name"], " ", fault["fault_type"])
			}
			walk(flat, path+" > "+key, inner)
		}
	case string:
		decoder := json.NewDecoder(strings.NewReader(value))
		decoder.UseNumber()
		var inner any
		if (strings.HasPrefix(value, "{") || strings.HasPrefix(value, "[")) && decoder.Decode(&inner) == nil {
			walk(flat, path, inner)
		} else {
			flat[path] = value
		}
	case nil:
	default:
		flat[path] = fmt.Sprint(value)
	}
}

// plainNumber spells out a quantity such as "1k".
func plainNumber(text string) string {
	quantity, err := resource.ParseQuantity(text)
	if err != nil {
		return text
	}
	return strconv.FormatInt(quantity.Value(), 10)
}
