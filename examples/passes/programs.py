"""Random programs in LLVM IR, as a naive front end would write them."""

import random

_OPERATIONS = ("add", "add", "sub", "mul", "and", "or", "xor")


class _Function:
    """Has a style of its own, so that different passes pay off on different programs."""

    def __init__(self, name, callees, source):
        self._random, self._callees, self._count = source, callees, 0
        self._style = {
            k: source.random() ** 2 for k in ("constant", "repeat", "branch", "loop", "call")
        }
        self._slots = [f"%slot{index}" for index in range(source.randint(2, 5))]
        self._seen = []
        linkage, hint = ("", "") if name == "main" else ("internal ", "alwaysinline")
        self.lines = [f"define {linkage}i32 @{name}(i32 %a, i32 %b) {hint} {{", "entry:"]
        self.lines += [f"  {slot} = alloca i32" for slot in self._slots]
        for slot in self._slots:
            self._emit(f"store i32 {source.choice(['%a', '%b', '%a', '%b', 3])}, ptr {slot}")
        self._block(source.randint(3, 7) if name == "main" else 2, depth=int(name != "main"))
        self._emit(f"ret i32 {self._value(('xor', self._slots[0], self._slots[1]))}")
        self.lines.append("}")

    def _emit(self, text):
        self.lines.append(f"  {text}")

    def _name(self):
        self._count += 1
        return f"n{self._count}"

    def _assign(self, text):
        self._emit(f"%{(name := self._name())} = {text}")
        return f"%{name}"

    def _chance(self, habit, most):
        return self._random.random() < most * self._style[habit]

    def _expression(self, depth):
        choose = self._random.choice
        if self._seen and self._chance("repeat", 0.6):
            return choose(self._seen)
        if depth == 0:
            return (
                choose([0, 1, 2, 7])
                if self._chance("constant", 0.7)
                else choose([*self._slots, "@port"])
            )
        self._seen.append((choose(_OPERATIONS), *(self._expression(depth - 1) for _ in range(2))))
        return self._seen[-1]

    def _value(self, expression):
        if isinstance(expression, tuple):
            operation, *operands = expression
            return self._assign(f"{operation} i32 {', '.join(map(self._value, operands))}")
        return (
            str(expression)
            if isinstance(expression, int)
            else self._assign(f"load i32, ptr {expression}")
        )

    def _block(self, statements, depth):
        for _ in range(statements):
            if depth < 2 and self._chance("branch", 0.6):
                self._branch(depth)
            elif depth < 2 and self._chance("loop", 0.4):
                self._loop(depth)
            else:
                value = self._value(self._expression(self._random.randint(1, 2)))
                if self._callees and self._chance("call", 0.8):
                    value = self._assign(
                        f"call i32 @{self._random.choice(self._callees)}(i32 {value}, i32 5)"
                    )
                self._emit(f"store i32 {value}, ptr {self._random.choice([*self._slots, '@port'])}")

    def _branch(self, depth):
        left, right = (self._value(self._expression(0)) for _ in range(2))
        yes, no, after = (self._name() for _ in range(3))
        self._emit(
            f"br i1 {self._assign(f'icmp slt i32 {left}, {right}')}, label %{yes}, label %{no}"
        )
        for label in (yes, no):
            self.lines.append(f"{label}:")
            self._block(self._random.randint(0, 2), depth + 1)
            self._emit(f"br label %{after}")
        self.lines.append(f"{after}:")

    def _loop(self, depth):
        counter, body, after = f"%{self._name()}", self._name(), self._name()
        self.lines.insert(2, f"  {counter} = alloca i32")
        self._emit(f"store i32 0, ptr {counter}")
        self._emit(f"br label %{body}")
        self.lines.append(f"{body}:")
        self._block(self._random.randint(0, 2), depth + 1)
        count = self._value(("add", counter, 1))
        self._emit(f"store i32 {count}, ptr {counter}")
        again = self._assign(f"icmp slt i32 {count}, {self._random.choice([1, 100, '%b'])}")
        self._emit(f"br i1 {again}, label %{body}, label %{after}")
        self.lines.append(f"{after}:")


def program(number):
    source = random.Random(number)
    helpers = [f"helper{index}" for index in range(source.randint(0, 2))]
    functions = [
        *(_Function(name, [], source) for name in helpers),
        _Function("main", helpers, source),
    ]
    return "\n".join(["@port = global i32 0", *(line for f in functions for line in f.lines)])
