package cluster

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sirupsen/logrus"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/test/apitest"
)

func TestFaultIsWrittenAtOnceAndAStormOnceASecond(t *testing.T) {
	forBothRoles(t, func(r *rig) {
		r.start()
		before := len(r.Requests())
		r.fail(1)
		pass(0)
		r.expect(nil, nil)
		r.equal("requests", len(r.Requests())-before, 1)

		for i := range 500 {
			pass(10 * time.Millisecond)
			r.fail(ascend.PhysicalID(i))
		}
		pass(time.Second)
		r.expect(nil, nil)
		if writes := len(r.Requests()) - before; writes < 6 || writes > 7 {
			r.Errorf("%d requests for a storm of 5 s", writes)
		}
		r.expectRisingTimes()
	})
}

func TestForeignEditDoesNotDelayTheNextFault(t *testing.T) {
	scenario(t, func(r *rig) {
		r.start()
		r.editInfo(func(c *corev1.ConfigMap) { c.Labels["team"] = "a" })
		pass(time.Millisecond)
		r.fail(1)
		pass(0)
		r.expect(nil, nil)
	})
}

func TestUpdateTimeRisesPastAPredecessorsClockAndAcrossRestarts(t *testing.T) {
	scenario(t, func(r *rig) {
		r.Put(systemConfigMap(infoName, r.info().Data(time.Now().Unix()+1000, nil)))
		r.start()
		r.fail(1)
		pass(time.Second)
		r.stop()
		r.Delete(r.stored())
		r.start()
		r.expect(nil, nil)
		r.equal("versions", len(apitest.Versions[*corev1.ConfigMap](r.Server, infoName)), 4)
		r.expectRisingTimes()
	})
}

func TestQuickSecondWriteIsRepeatedOnceForVolcano(t *testing.T) {
	scenario(t, func(r *rig) {
		r.start()
		r.fail(1)
		pass(time.Hour)
		r.equal("updates", r.Count("update", "configmaps"), 2)
		r.fail(2)
		pass(time.Hour)
		r.equal("updates", r.Count("update", "configmaps"), 3)
	})
}

func TestDamageIsRepairedWithinAMinuteAndReleasesNothing(t *testing.T) {
	for name, damage := range map[string]func(*rig){
		"deleted": func(r *rig) { r.Delete(r.stored()) },
		"recreated": func(r *rig) {
			replacement := r.stored()
			replacement.UID, replacement.Data[separatedKey] = "another", ""
			r.Put(replacement)
		},
		"emptied":    func(r *rig) { r.editInfo(func(c *corev1.ConfigMap) { c.Data = nil }) },
		"unlabelled": func(r *rig) { r.editInfo(func(c *corev1.ConfigMap) { c.Labels = nil }) },
		"mistyped":   func(r *rig) { r.editList("Ascend910-2Ascend910-5") },
		"added to":   func(r *rig) { r.editList("Ascend910-2,Ascend910-5,Ascend910-7") },
	} {
		t.Run(name, func(t *testing.T) {
			forBothRoles(t, func(r *rig) {
				r.separated = chips{2, 5}
				r.start()
				damage(r)
				pass(time.Minute)
				r.expect(chips{2, 5}, nil)
			})
		})
	}
}

func TestRepairKeepsForeignFieldsAndLeavesTwoGoodVersionsForClusterD(t *testing.T) {
	scenario(t, func(r *rig) {
		r.start()
		r.editInfo(func(c *corev1.ConfigMap) {
			c.Data["DeviceInfoCfg"] = strings.Replace(c.Data["DeviceInfoCfg"], `"[]"`, `""`, 1)
			c.Data["note"], c.Labels["team"], c.Finalizers, c.BinaryData = "mine", "a", []string{"a/b"}, map[string][]byte{"b": {0}}
		})
		pass(5 * time.Second)
		r.expect(nil, nil)
		c := r.stored()
		r.equal("foreign fields", []any{c.Data["note"], c.Labels["team"], c.Finalizers, c.BinaryData["b"]}, []any{"mine", "a", []string{"a/b"}, []byte{0}})
		r.equal("updates", r.Count("update", "configmaps"), 2)
	})
}

func TestOperatorReleasesAChip(t *testing.T) {
	for name, edit := range map[string]func(*rig){
		"at rest":    func(r *rig) { r.editList("Ascend910-5") },
		"typed idly": func(r *rig) { r.editList("\uFEFF, ascend910-5 \r\n") },
		"with its reason": func(r *rig) {
			r.editInfo(func(c *corev1.ConfigMap) { c.Data[separatedKey], c.Data["UpgradeFaultReason"] = "Ascend910-5", "{}" })
		},
		"between a read and a write": func(r *rig) {
			edit := sync.OnceFunc(func() { r.editList("Ascend910-5") })
			r.Intercept(func(request apitest.Request) error {
				if request.Verb == "update" {
					edit()
				}
				return nil
			})
			r.fail(1)
		},
		"during an outage": func(r *rig) {
			r.SetMode(apitest.Refuse)
			r.fail(1)
			r.editList("Ascend910-5")
			pass(time.Minute)
			r.SetMode(apitest.Up)
		},
		"while the plugin is down": func(r *rig) {
			r.stop()
			r.editList("Ascend910-5")
			r.start()
		},
		"just before a crash": func(r *rig) {
			r.change(func() { r.paused = true })
			r.editList("Ascend910-5")
			pass(2 * time.Minute)
			r.equal("list", r.stored().Data[separatedKey], "Ascend910-5")
			r.stop()
			r.paused = false
			r.start()
		},
	} {
		t.Run(name, func(t *testing.T) {
			forBothRoles(t, func(r *rig) {
				r.separated = chips{2, 5}
				r.start()
				edit(r)
				pass(time.Minute)
				r.expect(chips{5}, chips{2})
			})
		})
	}
}

func TestReleaseWorksWithCustomNames(t *testing.T) {
	scenario(t, func(r *rig) {
		r.names.Resource, r.names.Prefix, r.separated = "example.com/xpu", "xpu-", chips{2, 5}
		r.start()
		r.fail(1)
		pass(time.Minute)
		r.expect(chips{2, 5}, nil)
		r.editList("xpu-2")
		pass(time.Minute)
		r.expect(chips{2}, chips{5})
	})
}

func TestReleaseOfANameWhoseWriteWasNeverAcknowledged(t *testing.T) {
	forBothRoles(t, func(r *rig) {
		r.start()
		r.change(func() { r.separated = chips{2} })
		r.SetMode(apitest.LoseReplies)
		r.change(func() { r.paused = true })
		pass(0)
		r.stop()
		r.SetMode(apitest.Up)
		r.equal("list", r.stored().Data[separatedKey], "Ascend910-2")
		r.editList("")
		r.paused = false
		r.start()
		r.expect(nil, chips{2})
	})
}

func TestOneRemovalReleasesOnceEvenIfTheChipIsSeparatedAgain(t *testing.T) {
	scenario(t, func(r *rig) {
		r.separated = chips{2}
		r.start()
		r.Intercept(failing("update"))
		r.editList("")
		pass(time.Minute)
		r.separate(2)
		r.stop()
		r.editInfo(func(c *corev1.ConfigMap) { c.Labels["team"] = "a" })
		r.Intercept(nil)
		r.start()
		r.expect(chips{2}, chips{2})
	})
}

func failing(verbs ...string) func(apitest.Request) error {
	return func(request apitest.Request) error {
		if request.Resource == "configmaps" && slices.Contains(verbs, request.Verb) {
			return apierrors.NewServiceUnavailable("staged")
		}
		return nil
	}
}

func TestFailedReadsAndUnwrittenStateReleaseNothing(t *testing.T) {
	forBothRoles(t, func(r *rig) {
		r.start()
		r.Intercept(failing("update"))
		r.separate(2)
		r.editInfo(func(c *corev1.ConfigMap) { c.Labels["team"] = "a" })
		pass(2 * time.Minute)
		r.Intercept(nil)
		pass(10 * time.Second)
		r.expect(chips{2}, nil)

		r.Intercept(failing("get", "list", "watch"))
		r.EndWatches(true)
		pass(2 * time.Minute)
		r.Intercept(nil)
		pass(time.Minute)
		r.expect(chips{2}, nil)
	})
}

func TestOwnRemovalWithALostReplyIsNoRelease(t *testing.T) {
	forBothRoles(t, func(r *rig) {
		r.separated = chips{2}
		r.start()
		r.SetMode(apitest.LoseReplies)
		r.change(func() { r.separated = nil })
		pass(0)
		r.separate(2)
		r.SetMode(apitest.Up)
		pass(10 * time.Second)
		r.expect(chips{2}, nil)
	})
}

func TestNothingIsWrittenBeforeTheInheritanceIsAbsorbed(t *testing.T) {
	forBothRoles(t, func(r *rig) {
		r.separated = chips{2, 3}
		left := r.info().Data(time.Now().Unix(), nil)
		left[separatedKey], r.separated = "Ascend910-2,Ascend910-6", nil
		r.Put(systemConfigMap(infoName, left))
		r.start()
		r.expect(chips{2, 6}, nil)
		for _, version := range apitest.Versions[*corev1.ConfigMap](r.Server, infoName) {
			r.equal("list", version.Data[separatedKey], left[separatedKey])
		}
	})
}

func TestRestartInheritsHandAddedNamesButNotItsOwnOutdatedWrite(t *testing.T) {
	scenario(t, func(r *rig) {
		r.separated = chips{2}
		r.start()
		r.SetMode(apitest.Refuse)
		r.change(func() { r.separated = nil })
		r.stop()
		r.editList("Ascend910-2,Ascend910-4")
		r.SetMode(apitest.Up)
		r.start()
		r.expect(chips{4}, nil)
	})
}

func TestAwaitDeviceInfo(t *testing.T) {
	scenario(t, func(r *rig) {
		await := func() error {
			ctx, cancel := context.WithTimeout(r.Context(), time.Minute)
			defer cancel()
			return r.link.AwaitDeviceInfo(ctx)
		}
		r.start()
		r.SetMode(apitest.Hang)
		r.fail(1)
		r.equal("timed out", errors.Is(await(), context.DeadlineExceeded), true)
		r.SetMode(apitest.Up)
		r.must(await())
		r.expect(nil, nil)

		pass(time.Minute)
		r.SetRole(apitest.Role{"configmaps": {"get"}})
		r.fail(2)
		r.equal("forbidden", apierrors.IsForbidden(await()), true)
		before := r.Count("update", "configmaps")
		pass(10 * time.Minute)
		if tries := r.Count("update", "configmaps") - before; tries > 20 {
			r.Errorf("a refused write was tried %d times in 10 minutes", tries)
		}
		r.equal("warnings", r.logged(logrus.WarnLevel, "failed (writing ConfigMap"), 1)
		r.SetRole(nil)
		pass(time.Minute)
		r.expect(nil, nil)
	})
}

// The model: a chip is released exactly when an operator has removed its name.
func TestConfigMapAgreesAfterAnyRunOfFaultsEditsOutagesAndRestarts(t *testing.T) {
	for seed := range uint64(30) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			scenario(t, func(r *rig) {
				random := rand.New(rand.NewPCG(seed, 0))
				setOnline := func(bool) {}
				switch seed % 3 {
				case 1:
					r.SetRole(apitest.NarrowRole())
				case 2:
					setOnline = r.behindEdge().SetOnline
				}
				r.start()
				var separated, removed chips
				for step := range ascend.PhysicalID(40) {
					switch random.IntN(7) {
					case 0:
						r.fail(step)
					case 1, 2:
						r.separate(step)
						separated = append(separated, step)
					case 3:
						r.editInfo(func(c *corev1.ConfigMap) {
							first, rest, _ := strings.Cut(c.Data[separatedKey], ",")
							if device, err := r.names.Parse(ascend.DeviceName(first)); err == nil {
								c.Data[separatedKey], removed = rest, append(removed, device.Chip)
							}
						})
					case 4:
						r.SetMode([]apitest.Mode{apitest.Up, apitest.Up, apitest.Refuse, apitest.Hang, apitest.LoseReplies}[random.IntN(5)])
					case 5:
						setOnline(random.IntN(2) == 0)
					case 6:
						r.stop()
						r.start()
					}
					pass([]time.Duration{0, 0, 300 * time.Millisecond, 3 * time.Second}[random.IntN(4)])
				}
				r.SetMode(apitest.Up)
				setOnline(true)
				pass(2 * time.Minute)
				r.change(func() { slices.Sort(r.released) })
				slices.Sort(removed)
				r.expect(without(separated, removed), removed)
				r.expectRisingTimes()
			})
		})
	}
}
