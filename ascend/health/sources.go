package health

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/berth/berth/ascend/internal/files"
)

// Where MindCluster keeps the tables.
const (
	// TableDir is the folder of the files.
	TableDir = "/usr/local"
	// ConfigMapName is the ConfigMap in kube-system that overrides the files.
	ConfigMapName = "mindx-dl-fault-config"
)

// Document is the name of a table's file, and its key in the ConfigMap.
type Document string

// The documents.
const (
	FaultCodes    Document = "faultCode.json"
	Customization Document = "faultCustomization.json"
	SwitchCodes   Document = "SwitchFaultCode.json"
)

// Origin is where a table in force came from.
type Origin string

// The origins, each of which wins over those after it.
const (
	FromConfigMap Origin = "ConfigMap"
	FromFile      Origin = "file"
	// LastGood is a table whose key or file has since gone, or broken.
	LastGood Origin = "last good"
	// BuiltIn means that there is no table.
	BuiltIn Origin = "built-in"
)

// SavedTables are the tables in force, to be stored as JSON. Their content is
// private.
type SavedTables map[Document]savedTable

type savedTable struct {
	ConfigMap bool   `json:"configMap,omitempty"`
	Text      string `json:"text"`
}

// Sources decides, for each document, which table is in force. A document that
// cannot be used never replaces a table.
type Sources struct {
	dir             string
	layers          [3]layers
	intervalProblem error
}

// layers are the candidates for one document.
type layers struct {
	document Document
	inForce  table
	origin   Origin

	file, key, saved table
	// stat is that of the file when it was last read.
	stat fs.FileInfo
}

// NewSources starts from the saved tables, if any, and reads the files in dir.
func NewSources(dir string, saved SavedTables) *Sources {
	s := &Sources{dir: dir}
	for i, document := range []Document{FaultCodes, Customization, SwitchCodes} {
		l := &s.layers[i]
		l.document, l.origin = document, BuiltIn
		if old, ok := saved[document]; ok {
			if l.saved = parse(document, "the saved "+string(document), []byte(old.Text)); l.saved.usable() {
				l.inForce, l.origin = l.saved, LastGood
				if old.ConfigMap {
					l.origin = FromConfigMap
				}
			}
		}
	}
	s.ReadFiles()
	return s
}

// ReadFiles picks up changes to the files, at the cost of a stat for each that
// has none. It reports whether a table in force or its origin changed: then
// apply [Sources.Config] and store [Sources.Saved].
func (s *Sources) ReadFiles() (changed bool) {
	for i := range s.layers {
		l := &s.layers[i]
		l.readFile(filepath.Join(s.dir, string(l.document)))
		changed = l.choose(l.origin == FromConfigMap) || changed
	}
	return changed
}

// SetConfigMap takes the data of a ConfigMap that was read successfully, and
// reports a change as [Sources.ReadFiles] does. After a failed fetch, do not
// call it. That goes for NotFound too, which an offline edge proxy answers.
func (s *Sources) SetConfigMap(data map[string]string) (changed bool) {
	for i := range s.layers {
		l := &s.layers[i]
		text, present := data[string(l.document)]
		l.key = table{}
		if present {
			l.key = parse(l.document, fmt.Sprintf("ConfigMap %s, key %s", ConfigMapName, l.document), []byte(text))
		}
		changed = l.choose(present && l.origin == FromConfigMap) || changed
	}
	_, s.intervalProblem = PollInterval(data)
	return changed
}

// choose puts the best table in force. With pinned, the one in force came from
// a key that is not known to be gone.
func (l *layers) choose(pinned bool) (changed bool) {
	text, origin := l.inForce.text, l.origin
	switch {
	case l.key.usable():
		l.inForce, l.origin = l.key, FromConfigMap
	case pinned:
	case l.file.usable():
		l.inForce, l.origin = l.file, FromFile
	case l.inForce.usable():
		l.origin = LastGood
	}
	if l.key.usable() || l.file.usable() {
		l.saved = table{}
	}
	return text != l.inForce.text || origin != l.origin
}

func (l *layers) readFile(path string) {
	stat, err := os.Stat(path)
	if err == nil && files.Unchanged(l.stat, stat) {
		return
	}
	var data []byte
	if err == nil {
		data, err = files.Read(path, maxDocument>>20)
	}
	switch {
	case err == nil:
		l.file, l.stat = parse(l.document, path, data), stat
	case errors.Is(err, fs.ErrNotExist):
		l.file, l.stat = table{}, nil
	default:
		l.file, l.stat = refused(path, err), nil
	}
}

// Config gives the tables in force.
func (s *Sources) Config() Config {
	return Config{codes: s.layers[0].inForce.codes, rules: s.layers[1].inForce.rules, switches: s.layers[2].inForce.switches}
}

// Origin says where a document's table in force came from. With [BuiltIn] for
// [FaultCodes], faults are rated by the driver's severity alone.
func (s *Sources) Origin(document Document) Origin {
	for _, l := range s.layers {
		if l.document == document {
			return l.origin
		}
	}
	return BuiltIn
}

// PollInterval is how often a ConfigMap with this data asks to be fetched. A bad
// value gives the default, and an error that [Sources.Problems] has too.
func PollInterval(data map[string]string) (time.Duration, error) {
	const usual = 300 * time.Second
	text, ok := data["PollInterval"]
	if !ok {
		return usual, nil
	}
	seconds, err := strconv.Atoi(strings.Trim(text, "\uFEFF \t\r\n"))
	if err != nil || seconds < 30 || seconds > 3600 {
		return usual, fmt.Errorf("ConfigMap %s, key PollInterval: %.40q is not a number from 30 to 3600; using 300", ConfigMapName, text)
	}
	return time.Duration(seconds) * time.Second, nil
}

// Problems are the documents that are refused, and the entries that are skipped,
// as things stand: one line each, naming the place and the cause. They can
// change when no table does.
func (s *Sources) Problems() []string {
	var problems []string
	for _, l := range s.layers {
		for _, t := range []table{l.key, l.file, l.saved} {
			problems = append(problems, t.problems...)
		}
	}
	if s.intervalProblem != nil {
		problems = append(problems, s.intervalProblem.Error())
	}
	return problems
}

// Saved gives what [NewSources] needs to put the same tables in force.
func (s *Sources) Saved() SavedTables {
	saved := SavedTables{}
	for _, l := range s.layers {
		if l.inForce.usable() {
			saved[l.document] = savedTable{ConfigMap: l.origin == FromConfigMap, Text: l.inForce.text}
		}
	}
	return saved
}
