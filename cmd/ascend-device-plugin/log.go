package main

import (
	"io"
	"strings"
	"time"

	"github.com/DeRuina/timberjack"
	"github.com/go-logr/logr/funcr"
	"github.com/sirupsen/logrus"
	"google.golang.org/grpc/grpclog"
	"k8s.io/klog/v2"
)

const logFileMB = 20

type logSettings struct {
	format string
	// level is MindCluster's, from -1 for debug to 3 for critical.
	level int
	// file is empty for none.
	file               string
	maxAge, maxBackups int
}

// newLogger returns the process's logger, which also takes over the logs of the
// libraries, and a function that closes its file.
func newLogger(stderr io.Writer, s logSettings) (*logrus.Logger, func()) {
	log := logrus.New()
	log.SetOutput(stderr)
	log.SetLevel(logrus.InfoLevel - logrus.Level(s.level))
	const timeFormat = "2006-01-02T15:04:05.000Z07:00"
	log.SetFormatter(&logrus.TextFormatter{FullTimestamp: true, TimestampFormat: timeFormat})
	if s.format == "json" {
		log.SetFormatter(&logrus.JSONFormatter{TimestampFormat: timeFormat})
	}
	klog.SetLogger(funcr.New(func(_, line string) { log.WithField("from", "client-go").Debug(line) }, funcr.Options{}))
	grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, writerFunc(func(line []byte) {
		log.WithField("from", "grpc").Warn(strings.TrimSpace(string(line)))
	})))
	if s.file == "" {
		return log, func() {}
	}

	file := &timberjack.Logger{Filename: s.file, MaxSize: logFileMB, MaxAge: s.maxAge, MaxBackups: s.maxBackups, FileMode: 0o640}
	failing := false
	log.SetOutput(writerFunc(func(line []byte) {
		_, _ = stderr.Write(line)
		// A full disk must cost no more than the file's lines, and be told once.
		_, err := file.Write(line)
		if err != nil && !failing {
			warning, _ := log.Formatter.Format(&logrus.Entry{Logger: log, Time: time.Now(), Level: logrus.WarnLevel, Message: "Cannot write the log file: " + err.Error()})
			_, _ = stderr.Write(warning)
		}
		failing = err != nil
	}))
	return log, func() { _ = file.Close() }
}

// writerFunc is a writer that never fails.
type writerFunc func([]byte)

func (w writerFunc) Write(p []byte) (int, error) {
	w(p)
	return len(p), nil
}
