package conformance

// Names returns the names of the checks, in order.
func Names() []string { return checkNames() }
