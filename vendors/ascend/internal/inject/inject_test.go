package inject_test

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/vendors/ascend/internal/inject"
)

func TestANewVNPUGetsItsChipsOwner(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can give a file away")
	}
	root := t.TempDir()
	chip, vnpu := filepath.Join(root, "dev/davinci3"), filepath.Join(root, "dev/vdavinci148")
	if err := errors.Join(os.Mkdir(filepath.Dir(chip), 0o755), os.WriteFile(chip, nil, 0o660), os.WriteFile(vnpu, nil, 0o660), os.Chown(chip, 1000, 1001)); err != nil {
		t.Fatal(err)
	}
	inv := ascend.Inventory{Family: ascend.Family310P}
	injector, err := inject.New(inject.Config{Method: inject.Env, HostRoot: root}, inv)
	if err != nil {
		t.Fatal(err)
	}
	var stat syscall.Stat_t
	err = errors.Join(injector.Inherit(inv, ascend.Device{Chip: 3, VNPU: 148, Template: "vir02"}), syscall.Stat(vnpu, &stat))
	if err != nil || stat.Uid != 1000 || stat.Gid != 1001 {
		t.Errorf("it belongs to %d:%d, %v", stat.Uid, stat.Gid, err)
	}
}
