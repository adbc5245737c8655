package a5

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/internal/jsonfile"
)

const (
	// topologyLimit, in MiB, is over forty times the driver's largest file.
	topologyLimit = 8
	// edgeLimit, in KiB, bounds a list of ports, which grows manyfold when decoded.
	edgeLimit = 64
	// Ports are repeated for each address in an annotation, so they need limits of
	// their own. A chip has 18, with names of three bytes.
	portLimit, portNameLimit = 64, 16
	// chipLimit is far above the 64 chips of a pod.
	chipLimit = 4096
)

// topology is the part of a topology file that rank levels need.
type topology struct {
	text []byte
	// ports holds, in file order, each chip's ports on layers 0 to 2.
	ports map[ascend.PhysicalID][3][]string
}

// topologyFile follows the file of whichever product is asked for.
type topologyFile struct {
	root string
	file jsonfile.File[topology]
}

func (f *topologyFile) load(path string) (*topology, error) {
	if path = filepath.Join(cmp.Or(f.root, "/"), path); path != f.file.Path {
		f.file = jsonfile.File[topology]{Path: path, Limit: topologyLimit, Parse: parseTopology}
	}
	t, err := f.file.Load()
	if err != nil {
		err = fmt.Errorf("topology file: %w", err)
	}
	return t, err
}

func parseTopology(text []byte) (*topology, error) {
	var file struct {
		Edges json.RawMessage `json:"edge_list"`
	}
	if err := jsonfile.Unmarshal(text, &file); err != nil {
		return nil, err
	}
	// Edges are decoded one at a time, so that only their ports stay in memory.
	edges := json.NewDecoder(bytes.NewReader(file.Edges))
	if token, _ := edges.Token(); token != json.Delim('[') || !edges.More() {
		return nil, errors.New("edge_list is missing, empty or not a list")
	}
	t := &topology{text: text, ports: map[ascend.PhysicalID][3][]string{}}
	for n := 1; edges.More(); n++ {
		if err := t.addEdge(edges); err != nil {
			return nil, fmt.Errorf("edge %d: %w", n, err)
		}
	}
	return t, nil
}

func (t *topology) addEdge(edges *json.Decoder) error {
	var edge struct {
		Layer int               `json:"net_layer"`
		Link  string            `json:"link_type"`
		Chip  ascend.PhysicalID `json:"local_a"`
		Ports []string          `json:"local_a_ports"`
	}
	var text json.RawMessage
	if err := edges.Decode(&text); err != nil {
		return err
	}
	if len(text) > edgeLimit<<10 {
		return fmt.Errorf("longer than the limit of %d KiB", edgeLimit)
	}
	if err := json.Unmarshal(text, &edge); err != nil {
		return jsonfile.Explain(err)
	}
	if edge.Layer < 0 || edge.Layer > 2 || edge.Layer < 2 && edge.Link != "PEER2NET" {
		return nil
	}
	layers := t.ports[edge.Chip]
	for _, port := range edge.Ports {
		if !slices.Contains(layers[edge.Layer], port) {
			layers[edge.Layer] = append(layers[edge.Layer], port)
		}
		if len(port) > portNameLimit || len(layers[edge.Layer]) > portLimit {
			return fmt.Errorf("chip %d is past the limit of %d ports on a layer, of %d bytes each", edge.Chip, portLimit, portNameLimit)
		}
	}
	if t.ports[edge.Chip] = layers; len(t.ports) > chipLimit {
		return fmt.Errorf("more than the limit of %d chips", chipLimit)
	}
	return nil
}

// onDie keeps the ports that are named "<die>/<port>".
func onDie(ports []string, die byte) []string {
	prefix := fmt.Sprint(die, "/")
	return slices.DeleteFunc(slices.Clone(ports), func(port string) bool {
		return !strings.HasPrefix(port, prefix) || strings.Count(port, "/") != 1
	})
}
