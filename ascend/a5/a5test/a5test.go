// Package a5test writes made-up A5 topology files for tests.
//
// It serves Berth's own tests, and its API may change in any release.
package a5test

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"

	"github.com/berth/berth/ascend/a5"
)

// WriteTopology writes the product's topology file below root, for physical IDs
// 0 to 63. [a5.Identify] gives the product of an inventory. Every chip has
// these ports towards the network:
//
//	cards    layer 0: d2h
//	pods     layers 0 and 1: 0/1 0/2 1/0 1/1 1/2 1/3 1/5 1/6; layer 2: 0/1 0/2 1/1 1/2
//	servers  layer 1: 0/1 to 0/8; layer 2: 1/8
func WriteTopology(root string, product a5.Product) error {
	if product.TopologyPath == "" {
		return errors.New("the product has no topology file")
	}
	layers := [][]string{1: {"0/1", "0/2", "0/3", "0/4", "0/5", "0/6", "0/7", "0/8"}, 2: {"1/8"}}
	switch product.Class {
	case a5.ClassCard1P, a5.ClassCard4P:
		layers = [][]string{{"d2h"}}
	case a5.ClassPod:
		uplinks := []string{"0/1", "0/2", "1/0", "1/1", "1/2", "1/3", "1/5", "1/6"}
		layers = [][]string{uplinks, uplinks, {"0/1", "0/2", "1/1", "1/2"}}
	}
	type object = map[string]any
	var edges []object
	for chip := range 64 {
		if chip%2 == 0 && product.Class != a5.ClassCard1P {
			edges = append(edges, object{
				"net_layer": 0, "link_type": "PEER2PEER",
				"local_a": chip, "local_a_ports": []string{"1/7"}, "local_b": chip + 1, "local_b_ports": []string{"1/7"},
			})
		}
		for layer, ports := range layers {
			if ports != nil {
				edges = append(edges, object{"net_layer": layer, "link_type": "PEER2NET", "local_a": chip, "local_a_ports": ports})
			}
		}
	}
	text, err := json.MarshalIndent(object{"version": "2.0", "edge_count": len(edges), "edge_list": edges}, "", " ")
	if err != nil {
		return err
	}
	path := filepath.Join(root, product.TopologyPath)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o644)
}
