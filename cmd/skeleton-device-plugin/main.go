// Command skeleton-device-plugin serves the device nodes that match a pattern.
package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"log"
	"os/signal"
	"runtime/debug"
	"syscall"
	"time"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/vendors/skeleton"
)

var version string // The linker may set it.

func main() {
	var strategy skeleton.Strategy
	var cfg framework.Config
	flag.StringVar((*string)(&strategy.Resource), "resource", "example.com/accel", "the resource that pods ask for")
	flag.StringVar(&strategy.Glob, "glob", "/dev/accel/*", "the device nodes to serve")
	flag.DurationVar(&strategy.Interval, "interval", 250*time.Millisecond, "the time between looks at them")
	flag.StringVar(&cfg.PluginDir, "plugin-dir", framework.DefaultPluginDir, "the folder that holds kubelet.sock")
	printVersion := flag.Bool("version", false, "print the version and exit")
	if flag.Parse(); flag.NArg() > 0 {
		log.Fatalf("unexpected argument %q: is the pattern in quotes?", flag.Arg(0))
	} else if build, ok := debug.ReadBuildInfo(); ok && *printVersion {
		fmt.Println(cmp.Or(version, build.Main.Version))
		return
	}

	ctx, _ := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	if err := framework.Run(ctx, strategy, cfg); err != nil {
		log.Fatal(err)
	}
}
