package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/framework/podresources"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/mirror"
	"github.com/berth/berth/vendors/ascend/internal/node"
	"github.com/berth/berth/vendors/ascend/internal/statefile"
)

// knock connects and sends nothing, which no plugin takes for a client.
func knock(socket string) error {
	conn, err := net.DialTimeout("unix", socket, 2*time.Second)
	if err != nil {
		return err
	}
	return conn.Close()
}

func (e *exam) kubelet(context.Context) {
	socket := filepath.Join(e.PluginDir, "kubelet.sock")
	if err := knock(socket); err != nil {
		e.fail(err.Error(), "See that the kubelet runs, mount its device-plugins folder and name it with --plugin-dir. That folder does not move with the kubelet's --root-dir.")
	} else if err := writable(e.PluginDir); err != nil {
		e.fail("the plugin cannot make its socket: "+err.Error(), "Mount the folder writable, and run as root.")
	} else {
		e.pass("%s answers", socket)
	}
}

func (e *exam) podResources(ctx context.Context) {
	client := podresources.New(e.PodResourcesSocket)
	defer client.Close()
	listing, err := client.List(ctx)
	if err != nil {
		e.fail(err.Error(), "Mount pod-resources from the kubelet's --root-dir, and set --pod-resources-socket. Until then chips are served, but none is reset and no vNPU removed.")
		return
	}
	e.listing = &listing
	e.pass("%s answers, pods: %d", e.PodResourcesSocket, len(listing.Pods))
}

func (e *exam) plugins(context.Context) {
	entries, err := os.ReadDir(e.PluginDir)
	if err != nil {
		e.skip(err.Error())
		return
	}
	var ours, others []string
	tagged := regexp.MustCompile(`\.[0-9a-f]{6}\.[0-9a-f]{8}\.sock$`)
	for _, entry := range entries {
		name := entry.Name()
		stem := strings.TrimSuffix(tagged.ReplaceAllString(name, ""), ".sock")
		switch {
		case !slices.ContainsFunc(e.Rivals, func(pattern string) bool { ok, _ := filepath.Match(pattern, stem); return ok }):
		case knock(filepath.Join(e.PluginDir, name)) != nil:
		case tagged.MatchString(name):
			ours = append(ours, name)
		default:
			others = append(others, name)
		}
	}
	switch rival := strings.Join(others, ", "); {
	case len(others) > 0 && len(ours) > 0:
		e.fail("another Ascend plugin answers on "+rival+" while Berth serves", "Take one of the two off this node, and then restart the other.")
	case len(others) > 0:
		e.warn("another Ascend plugin answers on "+rival+", and Berth waits for as long as it does", `To switch, take it off this node. "compare" shows what would change.`)
	case len(ours) > 0:
		e.pass("Berth answers on %s, and no other Ascend plugin does", strings.Join(ours, ", "))
	default:
		e.pass("no Ascend plugin answers at present")
	}
}

// writable reports why files cannot be made in dir, or dir itself cannot be.
func writable(dir string) error {
	err := unix.Access(dir+"/.", unix.W_OK)
	if parent := filepath.Dir(dir); errors.Is(err, fs.ErrNotExist) && parent != dir {
		return writable(parent)
	}
	if disk := new(unix.Statfs_t); err == nil && unix.Statfs(dir, disk) == nil && disk.Blocks > 0 && disk.Bfree == 0 {
		err = unix.ENOSPC
	}
	if err != nil {
		return fmt.Errorf("%s: %w", dir, err)
	}
	return nil
}

func (e *exam) state(context.Context) {
	path := statefile.Path(e.StateDir)
	saved, err := statefile.Peek[node.Saved](e.StateDir)
	switch unwritable := writable(e.StateDir); {
	case unwritable != nil:
		e.fail(unwritable.Error(), "Free some space, or give --state-dir a writable folder of the host. Until then no chip is reset and no vNPU removed.")
	case errors.Is(err, statefile.ErrNewer):
		e.fail(path+" is from a newer release", "Run that release, or remove the file and restart the plugin. Cordons go with the file.")
	case errors.Is(err, fs.ErrNotExist):
		e.pass("%s can be written, and has no state yet", e.StateDir)
	case err != nil:
		e.fail(fmt.Sprintf("%s cannot be used: %v", path, err), "Restart the plugin, which sets a damaged file aside. Then cordon again what was cordoned.")
	default:
		e.saved = saved
		e.pass("%s can be read and written", path)
	}
}

func (e *exam) apiServer(ctx context.Context) {
	e.Cluster.Changed = func() {}
	link, err := cluster.New(e.Cluster)
	if err != nil {
		tell := e.warn
		if e.Volcano || e.Cluster.Kubeconfig != "" {
			tell = e.fail
		}
		tell(err.Error(), "Set NODE_NAME, and give the pod a service account or --kubeconfig. Only chips without Volcano are served without them.")
		return
	}
	if found, err := link.Inspect(ctx); err != nil {
		e.fail(err.Error(), "Check NODE_NAME, the way to the API server and the plugin's role.")
	} else {
		e.api = &found
		e.pass("it knows node %s, pods: %d", e.Cluster.Node, len(found.Pods))
	}

	e.check = "role"
	const remedy = "Add that to the role of the plugin's service account."
	switch lacking, err := lacks(ctx, link, cluster.Needed()...); {
	case err != nil:
		e.skip(err.Error())
		return
	case lacking != "":
		e.fail("it may not "+lacking, remedy)
	default:
		e.pass("it allows all that the plugin needs")
	}
	if mirror.HasFolder(e.Inject.HostRoot) {
		lacking, _ := lacks(ctx, link, cluster.Permission{Verb: "list", Resource: "configmaps"}, cluster.Permission{Verb: "watch", Resource: "configmaps"})
		if lacking != "" {
			e.warn("jobs' ConfigMaps are not copied to the host, since it may not "+lacking+" in all namespaces", remedy)
		}
	}
}

func lacks(ctx context.Context, link *cluster.Link, wanted ...cluster.Permission) (string, error) {
	var lacking []string
	for _, p := range wanted {
		allowed, err := link.May(ctx, p)
		if err != nil {
			return "", err
		}
		if !allowed {
			lacking = append(lacking, strings.TrimSuffix(p.Verb+" "+p.Resource+" in "+p.Namespace, " in "))
		}
	}
	return strings.Join(lacking, ", "), nil
}

func (e *exam) faultTables(context.Context) {
	sources := health.NewSources(e.TableDir, e.saved.Tables)
	if e.api != nil && e.api.FaultTables != nil {
		sources.SetConfigMap(e.api.FaultTables)
	}
	if problems := sources.Problems(); len(problems) > 0 {
		e.fail(strings.Join(problems, "\n"), "Correct the table. The plugin picks it up without a restart.")
	} else if origin := sources.Origin(health.FaultCodes); origin != health.BuiltIn {
		e.pass("%s is in force (%s)", health.FaultCodes, origin)
	} else {
		e.warn(fmt.Sprintf("no %s was found, so faults are rated by the driver's severity alone", health.FaultCodes),
			fmt.Sprintf("Put MindCluster's tables in the ConfigMap %s or in %s.", health.ConfigMapName, e.TableDir))
	}
}
