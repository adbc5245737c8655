package compat

import (
	"fmt"
	"go/types"
	"regexp"
	"slices"
	"strings"
)

const module = "github.com/berth/berth/"

// description has a line for each thing that outside code can depend on.
type description struct {
	lines []string
	seen  map[*types.TypeName]bool
}

// describe lists the packages' exported names, and the types of internal packages
// that can be reached through them, as behind an alias.
func describe(packages ...*types.Package) []string {
	d := description{seen: map[*types.TypeName]bool{}}
	for _, pkg := range packages {
		for _, name := range pkg.Scope().Names() {
			if object := pkg.Scope().Lookup(name); object.Exported() {
				d.object(object)
			}
		}
	}
	slices.Sort(d.lines)
	return d.lines
}

func qualify(pkg *types.Package) string { return strings.TrimPrefix(pkg.Path(), module) }

func (d *description) add(owner types.Object, format string, args ...any) {
	path := qualify(owner.Pkg())
	own := regexp.MustCompile(`([^\w/])` + regexp.QuoteMeta(path) + `\.`)
	d.lines = append(d.lines, "pkg "+path+", "+own.ReplaceAllString(fmt.Sprintf(format, args...), "$1"))
}

func (d *description) object(object types.Object) {
	switch object := object.(type) {
	case *types.Const:
		d.add(object, "const %s %s = %s", object.Name(), d.text(object.Type()), object.Val().ExactString())
	case *types.Var:
		d.add(object, "var %s %s", object.Name(), d.text(object.Type()))
	case *types.Func:
		d.add(object, "func %s%s%s", object.Name(), d.parameters(object.Signature().TypeParams()), d.signature(object.Type()))
	case *types.TypeName:
		if object.IsAlias() {
			d.add(object, "type %s = %s", object.Name(), d.text(types.Unalias(object.Type())))
		} else {
			d.named(object.Type().(*types.Named))
		}
	}
}

func (d *description) named(named *types.Named) {
	object := named.Obj()
	if d.seen[object] || !object.Exported() || object.Pkg() == nil || !strings.HasPrefix(object.Pkg().Path(), module) {
		return
	}
	d.seen[object] = true
	head := "type " + object.Name() + d.parameters(named.TypeParams())
	switch under := named.Underlying().(type) {
	case *types.Struct:
		d.add(object, "%s struct", head)
		if types.Comparable(named) {
			d.add(object, "%s struct, comparable", head)
		}
		for i := range under.NumFields() {
			if field := under.Field(i); field.Exported() {
				kind := map[bool]string{true: "embedded "}[field.Embedded()]
				d.add(object, "%s struct, %s%s", head, kind, strings.TrimSpace(field.Name()+" "+d.text(field.Type())+" "+under.Tag(i)))
			}
		}
	case *types.Interface:
		d.methodsOf(object, head, under)
		return
	default:
		d.add(object, "%s %s", head, d.text(under))
	}
	onValue := types.NewMethodSet(named)
	for selection := range types.NewMethodSet(types.NewPointer(named)).Methods() {
		if method := selection.Obj(); method.Exported() {
			star := map[bool]string{true: "*"}[onValue.Lookup(nil, method.Name()) == nil]
			d.add(object, "method (%s%s) %s%s", star, object.Name(), method.Name(), d.signature(method.Type()))
		}
	}
}

// methodsOf names all methods on one line if outsiders can implement the
// interface, so that one more changes that line.
func (d *description) methodsOf(object types.Object, head string, iface *types.Interface) {
	var names []string
	for method := range iface.Methods() {
		if method.Exported() {
			names = append(names, method.Name())
			d.add(object, "%s interface, %s%s", head, method.Name(), d.signature(method.Type()))
		}
	}
	switch {
	case !iface.IsMethodSet():
		d.add(object, "%s %s", head, types.TypeString(iface, qualify))
	case len(names) < iface.NumMethods():
		d.add(object, "%s interface, sealed", head)
	default:
		d.add(object, "%s interface { %s }", head, strings.Join(names, ", "))
	}
}

func (d *description) parameters(list *types.TypeParamList) string {
	var texts []string
	for parameter := range list.TypeParams() {
		texts = append(texts, parameter.String()+" "+d.text(parameter.Constraint()))
	}
	if texts == nil {
		return ""
	}
	return "[" + strings.Join(texts, ", ") + "]"
}

func (d *description) signature(t types.Type) string { return strings.TrimPrefix(d.text(t), "func") }

func (d *description) text(t types.Type) string { return types.TypeString(d.plain(t), qualify) }

// plain drops the names of parameters, which may change, and describes the named
// types that it meets.
func (d *description) plain(t types.Type) types.Type {
	switch t := t.(type) {
	case *types.Alias:
		d.plain(types.Unalias(t))
	case *types.Named:
		d.named(t.Origin())
		for argument := range t.TypeArgs().Types() {
			d.plain(argument)
		}
	case *types.Pointer:
		return types.NewPointer(d.plain(t.Elem()))
	case *types.Slice:
		return types.NewSlice(d.plain(t.Elem()))
	case *types.Array:
		return types.NewArray(d.plain(t.Elem()), t.Len())
	case *types.Chan:
		return types.NewChan(t.Dir(), d.plain(t.Elem()))
	case *types.Map:
		return types.NewMap(d.plain(t.Key()), d.plain(t.Elem()))
	case *types.Signature:
		return types.NewSignatureType(nil, nil, nil, d.nameless(t.Params()), d.nameless(t.Results()), t.Variadic())
	}
	return t
}

func (d *description) nameless(tuple *types.Tuple) *types.Tuple {
	var variables []*types.Var
	for variable := range tuple.Variables() {
		variables = append(variables, types.NewParam(0, nil, "", d.plain(variable.Type())))
	}
	return types.NewTuple(variables...)
}
