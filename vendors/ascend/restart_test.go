package ascend

import "testing"

func TestAFaultThatReturnsWhileThePluginIsDownIsInTheFirstList(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B")
	r.start(res910)
	r.flap(1)
	r.halt(res910)
	r.raise(1, codeRequest)
	equal(t, "unhealthy", unhealthy(r.start(res910)), ids910(1))
}
