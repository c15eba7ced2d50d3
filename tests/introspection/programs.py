"""Small programs that read a number, each with a change that follows. They need no TensorFlow."""

import importlib.util
import textwrap

PRELUDE = """
import argparse, collections, contextlib, copy, dataclasses, enum, functools, operator, os, sys, types, typing
import numpy as np

beta, other, key = 1.0, 1.0, "beta"
weights = {"beta": 1.0, "other": 5.0}
nested = {"loss": {"beta": 1.0, "terms": [1.0, 3.0]}, "log": []}
many, table = [1.0] * 1000, {n: 1.0 for n in range(1000)}
tags, queue = {"a"}, collections.deque([1.0])
array, grid = np.ones(20_000), np.ones((50, 400))
view, columns, records = array[::2], np.asfortranarray(grid), np.ones(3, [("beta", "f4"), ("other", "f4")])
frozen_view = array.view()
frozen_view.flags.writeable = False
space, options = types.SimpleNamespace(beta=1.0, other=1.0), argparse.Namespace(beta=1.0)
chain, proxy = collections.ChainMap({}, weights), types.MappingProxyType(weights)
user_dict, ordered = collections.UserDict(beta=1.0), collections.OrderedDict(beta=1.0, other=5.0)
defaults = collections.defaultdict(float)
settings = sys.modules["reads_settings"] = types.ModuleType("reads_settings")
settings.beta = settings.other = 1.0
os.environ["READS_BETA"] = "1"

class Meta(type):
    scale = 1.0
    def __getitem__(cls, name):
        return getattr(cls, name)
class CFG(metaclass=Meta):
    beta = other = 1.0
    class Loss:
        beta = 1.0
class Trial(CFG):
    pass
class Base:
    shared = 1.0
    def __init__(self):
        self.beta, self.other, self.__secret, self.log = 1.0, 1.0, 1.0, []
    @staticmethod
    def static():
        return weights["beta"]
    @classmethod
    def of_class(cls):
        return cls.shared
    @property
    def doubled(self):
        return 2 * self.beta
    def method(self):
        return self.beta
    def secret(self):
        return self.__secret
    def itself(self):
        return self
    def terms(self):
        yield self.beta
        yield weights["beta"]
    def note(self):
        self.seen = True
        return 1.0
class Child(Base):
    shared = 3.0
    def method(self):
        return super().method()
    def inherited(self):
        return super().shared
    def old_style(self):
        return Base.method(self)
class Special(Base):
    def __getitem__(self, name):
        return weights[name]
    def __call__(self):
        return self.beta
    def __float__(self):
        return self.beta
    def __rmul__(self, left):
        return left * self.beta
    def __bool__(self):
        return self.beta > 1
    def __len__(self):
        return int(self.beta)
    def __iter__(self):
        return iter([self.beta])
    def __contains__(self, number):
        return number == self.beta
    def __enter__(self):
        return self.beta
    def __exit__(self, *error):
        pass
    def __array__(self, dtype=None, copy=None):
        return np.array([self.beta])
class Forwarding:
    def __init__(self, inner):
        self._inner = inner
    def __getattr__(self, name):
        return getattr(self._inner, name)
class Dotted(dict):
    __getattr__ = dict.__getitem__
class OwnDotted(dict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None
class Mirrored(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self
class Overriding(dict):
    def __getitem__(self, name):
        return 2 * super().__getitem__(name)
class Fallback(dict):
    def __missing__(self, name):
        return weights[name]
class OwnMapping(collections.abc.Mapping):
    def __init__(self):
        self.data = {"beta": 1.0}
    def __getitem__(self, name):
        return self.data[name]
    def __iter__(self):
        return iter(self.data)
    def __len__(self):
        return len(self.data)
class Field:
    def __get__(self, instance, kind):
        return instance.__dict__["stored"]
class Described:
    beta = Field()
    def __init__(self):
        self.stored = 1.0
class Slotted:
    __slots__ = ("beta", "other")
    def __init__(self):
        self.beta = self.other = 1.0
@dataclasses.dataclass
class Data:
    beta: float = 1.0
    other: float = 1.0
class Pair(typing.NamedTuple):
    first: object
    second: float
class Mode(enum.Enum):
    LOW, HIGH = 1.0, 2.0

base, child, special, slotted, data, described = Base(), Child(), Special(), Slotted(), Data(), Described()
forwarding, dotted, own_dotted, mirrored = Forwarding(base), Dotted(beta=1.0), OwnDotted(beta=1.0), Mirrored(beta=1.0)
overriding, fallback, own_mapping = Overriding(beta=1.0), Fallback(), OwnMapping()
pair, mode, parts, crowd = Pair(data, 1.0), Mode.LOW, [Base(), Base()], [Data() for _ in range(400)]

def attribute_of(holder):
    return holder.beta
def item_of(holder):
    return holder["beta"]
def starred(*args, **kwargs):
    return args[0].beta if args else kwargs["holder"]["beta"]
def by_name(holder, name):
    return getattr(holder, name)
def with_default(holder=weights, scale=1.0):
    return holder["beta"] * scale
def or_else(holder=None):
    holder = holder or data
    return holder.beta
def give():
    return data
def give_dict():
    return weights
def aliased():
    loss = nested["loss"]
    return loss["beta"]
def looped():
    total = 0.0
    for part in parts:
        total += part.beta
    return total
def unpacked():
    first, second = parts
    return second.beta
def entered():
    with special as value:
        return value
def caught():
    try:
        return weights["late"]
    except KeyError:
        return 0.0
def matched():
    match data:
        case Data(beta=found):
            return found
def inner():
    def deeper():
        return base.beta
    return deeper()
def imported():
    from reads_settings import beta
    return beta
def tagged():
    return tagged.scale
tagged.scale = 1.0
def undecorated(function):
    def wrapper():
        return function()
    return wrapper
@undecorated
def decorated():
    return beta
@contextlib.contextmanager
def managed():
    yield weights["beta"]
def in_manager():
    with managed() as value:
        return value
@functools.singledispatch
def dispatched(value):
    return 0.0
@dispatched.register(int)
def _(value):
    return beta
def counter():
    level = 1.0
    def get():
        return level
    def put(value):
        nonlocal level
        level = value
    return get, put
def branching():
    if other > 3:
        return base.beta
    return 1.0
def logging():
    nested["log"].append(1)
    return 1.0
(get_a, put_a), (get_b, put_b) = counter(), counter()
bound, partial, getter = base.method, functools.partial(item_of, weights), weights.get
partial_by_name = functools.partial(with_default, scale=1.0)
registry, chosen = {"loss": attribute_of}, attribute_of
"""

SEEN = [
    # names and classes
    ("beta", "beta = 2.0"),
    ("CFG.beta", "CFG.beta = 2.0"),
    ("CFG.Loss.beta", "CFG.Loss.beta = 2.0"),
    ("CFG.scale", "Meta.scale = 2.0"),
    ("CFG['beta']", "CFG.beta = 2.0"),
    ("Trial.beta", "CFG.beta = 2.0"),
    ("Trial.beta", "Trial.beta = 2.0"),
    ("Trial().beta", "CFG.beta = 2.0"),
    ("base.shared", "Base.shared = 2.0"),
    ("base.shared", "base.shared = 2.0"),
    ("type(base).shared", "Base.shared = 2.0"),
    ("base.__class__.shared", "Base.shared = 2.0"),
    ("settings.beta", "settings.beta = 2.0"),
    ("space.beta", "space.beta = 2.0"),
    ("options.beta", "options.beta = 2.0"),
    ("slotted.beta", "slotted.beta = 2.0"),
    ("pair.first.beta", "data.beta = 2.0"),
    ("pair.second", "pair = pair._replace(second=2.0)"),
    ("mode.value", "mode = Mode.HIGH"),
    ("tagged()", "tagged.scale = 2.0"),
    # methods
    ("Base.static()", "weights['beta'] = 2.0"),
    ("Base.of_class()", "Base.shared = 2.0"),
    ("child.of_class()", "Child.shared = 2.0"),
    ("base.doubled", "base.beta = 2.0"),
    ("base.secret()", "base._Base__secret = 2.0"),
    ("base.itself().beta", "base.beta = 2.0"),
    ("base.method()", "Base.method = lambda self: 2.0"),
    ("base.method()", "base.method = lambda: 2.0"),
    ("sum(base.terms())", "weights['beta'] = 2.0"),
    ("bound()", "base.beta = 2.0"),
    ("child.method()", "child.beta = 2.0"),
    ("child.inherited()", "Base.shared = 2.0"),
    ("child.old_style()", "child.beta = 2.0"),
    # special methods
    ("special['beta']", "weights['beta'] = 2.0"),
    *[
        (read, "special.beta = 2.0")
        for read in (
            *("special()", "float(special)", "3 * special", "2 if special else 1", "len(special)"),
            *("sum(special)", "2.0 in special", "entered()", "np.asarray(special)[0]"),
        )
    ],
    ("forwarding.beta", "base.beta = 2.0"),
    ("described.beta", "described.stored = 2.0"),
    # arguments and results
    ("attribute_of(CFG)", "CFG.beta = 2.0"),
    ("attribute_of(Trial)", "CFG.beta = 2.0"),
    ("attribute_of(settings)", "settings.beta = 2.0"),
    ("attribute_of(holder=space)", "space.beta = 2.0"),
    ("attribute_of(slotted)", "slotted.beta = 2.0"),
    ("attribute_of(dotted)", "dotted['beta'] = 2.0"),
    ("item_of(weights)", "weights['beta'] = 2.0"),
    ("item_of(nested['loss'])", "nested['loss']['beta'] = 2.0"),
    ("item_of(chain)", "weights['beta'] = 2.0"),
    ("item_of(give_dict())", "weights['beta'] = 2.0"),
    ("starred(data)", "data.beta = 2.0"),
    ("starred(holder=weights)", "weights['beta'] = 2.0"),
    ("by_name(data, 'beta')", "data.beta = 2.0"),
    ("by_name(CFG, 'be' + key[2:])", "CFG.beta = 2.0"),
    ("with_default()", "weights['beta'] = 2.0"),
    ("or_else()", "data.beta = 2.0"),
    ("give().beta", "data.beta = 2.0"),
    ("give_dict()['beta']", "weights['beta'] = 2.0"),
    ("[dotted][0].beta", "dotted['beta'] = 2.0"),
    ("(space if other else data).beta", "space.beta = 2.0"),
    ("partial()", "weights['beta'] = 2.0"),
    ("partial_by_name()", "partial_by_name.keywords['scale'] = 2.0"),
    ("registry['loss'](data)", "registry['loss'] = lambda _: 2.0"),
    ("chosen(data)", "chosen = lambda _: 2.0"),
    ("sum(map(attribute_of, parts))", "parts[1].beta = 2.0"),
    ("Data(**weights).beta", "weights['beta'] = 2.0"),
    # ways to reach an attribute
    ("getattr(data, key)", "data.beta = 2.0"),
    ("getattr(data, 'late', 1.0)", "data.late = 2.0"),
    ("hasattr(space, 'late')", "space.late = 2.0"),
    ("vars(options)['beta']", "options.beta = 2.0"),
    ("data.__dict__['beta']", "data.beta = 2.0"),
    ("dataclasses.asdict(data)['beta']", "data.beta = 2.0"),
    ("dataclasses.replace(data).beta", "data.beta = 2.0"),
    ("copy.copy(base).method()", "base.beta = 2.0"),
    ("operator.attrgetter('beta')(data)", "data.beta = 2.0"),
    ("float('{0.beta}'.format(data))", "data.beta = 2.0"),
    ("data == Data()", "data.beta = 2.0"),
    ("matched()", "data.beta = 2.0"),
    # functions
    ("aliased()", "nested['loss']['beta'] = 2.0"),
    ("looped()", "parts[1].beta = 2.0"),
    ("looped()", "parts.append(Base())"),
    ("unpacked()", "parts[1].beta = 2.0"),
    ("inner()", "base.beta = 2.0"),
    ("decorated()", "beta = 2.0"),
    ("dispatched(1)", "beta = 2.0"),
    ("in_manager()", "weights['beta'] = 2.0"),
    ("branching()", "other, base.beta = 4.0, 2.0"),
    ("get_a() + get_b()", "put_a(2.0)"),
    ("get_a() + get_b()", "put_b(2.0)"),
    ("sum(part.beta for part in parts)", "parts[1].beta = 2.0"),
    ("sum([weights[name] for name in ('beta', 'other')])", "weights['beta'] = 2.0"),
    ("sum(each.beta for each in crowd)", "crowd[399].beta = 2.0"),
    # mappings and other containers
    ("weights[key]", "weights['beta'] = 2.0"),
    ("weights[key]", "key = 'other'"),
    ("weights.get('late', 1.0)", "weights['late'] = 2.0"),
    ("weights.get('late', beta)", "beta = 2.0"),
    ("getter('beta')", "weights['beta'] = 2.0"),
    ("caught()", "weights['late'] = 2.0"),
    ("'late' in weights", "weights['late'] = 2.0"),
    ("sum(weights.values())", "weights['beta'] = 2.0"),
    ("{**weights}['beta']", "weights['beta'] = 2.0"),
    ("chain['beta']", "weights['beta'] = 2.0"),
    ("chain['beta']", "chain['beta'] = 2.0"),
    ("sum(chain.values())", "weights['beta'] = 2.0"),
    ("proxy['beta']", "weights['beta'] = 2.0"),
    ("user_dict.get('beta')", "user_dict['beta'] = 2.0"),
    ("next(iter(ordered.values()))", "ordered.move_to_end('beta')"),
    ("defaults['beta']", "defaults['beta'] = 2.0"),
    ("dotted.beta", "dotted['beta'] = 2.0"),
    ("own_dotted.beta", "own_dotted['beta'] = 2.0"),
    ("mirrored.beta", "mirrored['beta'] = 2.0"),
    ("overriding['beta']", "overriding['beta'] = 2.0"),
    ("fallback['beta']", "weights['beta'] = 2.0"),
    ("own_mapping.get('beta')", "own_mapping.data['beta'] = 2.0"),
    ("sum(own_mapping.values())", "own_mapping.data['late'] = 2.0"),
    ("float(os.environ['READS_BETA'])", "os.environ['READS_BETA'] = '2'"),
    ("float(os.environ.get('READS_BETA', 0))", "os.environ['READS_BETA'] = '2'"),
    ("imported()", "settings.beta = 2.0"),
    ("sum(many)", "many[999] = 2.0"),
    ("many[-1]", "many.append(2.0)"),
    ("sum(many[900:])", "many[999] = 2.0"),
    ("table[999]", "table[999] = 2.0"),
    ("sum(table.values())", "table[999] = 2.0"),
    ("sum(nested['loss']['terms'])", "nested['loss']['terms'][1] = 2.0"),
    ("'b' in tags", "tags.symmetric_difference_update('ab')"),
    ("queue[0]", "queue.appendleft(2.0)"),
    # arrays
    ("array.sum()", "array[12_345] = 2.0"),
    ("np.sum(array)", "array[19_999] = 2.0"),
    ("array[12_345]", "array[12_345] = 2.0"),
    ("array[-20_000]", "array[0] = 2.0"),
    ("array[7:9].sum()", "array[8] = 2.0"),
    ("grid[3, 7]", "grid[3, 7] = 2.0"),
    ("grid[:, 7].sum()", "grid[49, 7] = 2.0"),
    ("view.sum()", "array[12_346] = 2.0"),
    ("frozen_view.sum()", "array[12_345] = 2.0"),
    ("columns.sum()", "columns[17, 301] = 2.0"),
    ("records['beta'].sum()", "records['beta'][1] = 2.0"),
]

UNRELATED = [
    ("beta", "other = 2.0"),
    ("beta", "beta = float('1')"),
    ("weights['beta']", "weights['other'] = 2.0"),
    ("weights[key]", "weights['other'] = 2.0"),
    ("weights.get('beta', 0)", "weights['other'] = 2.0"),
    ("item_of(weights)", "weights['other'] = 2.0"),
    ("chain['beta']", "weights['other'] = 2.0"),
    ("special['beta']", "weights['other'] = 2.0"),
    ("aliased()", "nested['loss']['terms'].append(2.0)"),
    ("attribute_of(CFG)", "CFG.other = 2.0"),
    ("attribute_of(settings)", "settings.other = 2.0"),
    ("give().beta", "data.other = 2.0"),
    ("getattr(data, 'beta')", "data.other = 2.0"),
    ("child.method()", "child.other = 2.0; child.log.append(1)"),
    ("base.note()", "base.seen = False"),
    ("looped()", "parts[0].other = 2.0"),
    ("get_a()", "put_b(2.0)"),
    ("Base.static()", "Base.shared = 2.0"),
    ("array.shape[0] + len(array)", "array[0] = 2.0"),
    ("array[7:9].sum() + array[3]", "array[10] = 2.0"),
    ("len(many)", "many[0] = 2.0"),
    ("logging()", "nested['log'].append(2)"),
    ("float(os.environ['READS_BETA'])", "os.environ['READS_OTHER'] = '2'"),
]


def load(folder, read, change, *, in_function):
    """Return a function that reads, and one that makes the change. Its names are globals, or a function's locals."""
    source = f"{PRELUDE}\ndef read():\n    return {read}\n"
    if in_function:
        source = "def program():\n" + textwrap.indent(f"{source}yield read\n{change}\nyield\n", "    ")
    (path := folder / "program.py").write_text(source)  # AutoGraph needs the source
    spec = importlib.util.spec_from_file_location("program", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    if in_function:
        steps = module.program()
        return next(steps), lambda: next(steps)
    return module.read, lambda: exec(change, vars(module))
