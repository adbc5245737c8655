package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/berth/berth/framework/outbox"
)

func Example() {
	var dispatcher outbox.Dispatcher
	away := true
	remote := outbox.NewAcked(&dispatcher, outbox.Pace{}, outbox.Retry{}, func(_ context.Context, device, state string) error {
		if away {
			away = false
			fmt.Println("the remote is away")
			return errors.New("no route")
		}
		fmt.Println(device, "is", state)
		return nil
	})
	remote.Put("device-0", 1, "healthy")
	remote.Put("device-0", 2, "unhealthy")

	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { dispatcher.Run(ctx) })
	fmt.Println("error:", remote.Wait(ctx, "device-0", 2))
	stop()
	running.Wait()
	// Output:
	// the remote is away
	// device-0 is unhealthy
	// error: <nil>
}
