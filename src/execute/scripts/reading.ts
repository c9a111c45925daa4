import { type CallExpression, type Expression, type Node, parse } from 'luaparse';
import type { Bytes } from '../../redis/bytes';

// Reads from a script's text which commands it may call, and on what. A script is not rolled back, so what cannot work on a
// sharded key has to be found before it starts.

/** What the text says of one argument of a call. */
export type Operand =
  | { readonly from: 'KEYS' | 'ARGV'; readonly index: number }
  /** `unpack` of that list, from `index` on. */
  | { readonly allOf: 'KEYS' | 'ARGV'; readonly index: number }
  | { readonly text: Bytes }
  /** It is joined from several texts with `..`. As a key, it is taken to be none of those that the script declares. */
  | 'built'
  | 'unknown';

export interface Reading {
  /** The arguments of each `redis.call` and `redis.pcall`, with the command's name first. */
  readonly calls: readonly (readonly Operand[])[];
  /** The same, with each argument cut into the pieces that `..` joins. */
  readonly callsInPieces: readonly (readonly (readonly Operand[])[])[];
  /** The strings in the text that may name a command. It is set only if the command of some call cannot be told. */
  readonly strings?: readonly Bytes[];
  /** A name in the text, such as `_G`, by which the script could reach Redis other than through `redis`. */
  readonly backDoor?: string | undefined;
}

const REDIS_NAMES = new Set(['redis', 'server']);
const BACK_DOORS = new Set(['_G', 'getfenv', 'load', 'loadstring']);
/** Stands for the value of a variable that cannot be told, as when it is bound more than once. */
const AMBIGUOUS = null;

type Call = Pick<CallExpression, 'base' | 'arguments'>;
type Bindings = Map<string, Expression | typeof AMBIGUOUS>;

function bindingsIn(nodes: readonly Node[]): Bindings {
  const bindings: Bindings = new Map();
  const bind = (variable: Node, value: Expression | typeof AMBIGUOUS): void => {
    if (variable.type === 'Identifier') {
      bindings.set(variable.name, bindings.has(variable.name) ? AMBIGUOUS : value);
    }
  };
  for (const node of nodes) {
    if (node.type === 'LocalStatement') {
      node.variables.forEach((variable, at) => bind(variable, node.init[at] ?? AMBIGUOUS));
    }
    if (node.type === 'AssignmentStatement' || node.type === 'ForGenericStatement') {
      for (const variable of node.variables) bind(variable, AMBIGUOUS);
    }
    if (node.type === 'ForNumericStatement') bind(node.variable, AMBIGUOUS);
    if (node.type === 'FunctionDeclaration') {
      for (const parameter of node.parameters) bind(parameter, AMBIGUOUS);
    }
  }
  return bindings;
}

class Reader {
  private readonly bindings: Bindings;

  constructor(private readonly nodes: readonly Node[]) {
    this.bindings = bindingsIn(nodes);
  }

  read(): Reading {
    const { nodes } = this;
    const allCalls = nodes
      .filter((node) => node.type === 'CallExpression')
      .map((call) => this.withoutPcall(call));
    const direct = allCalls.filter(({ base }) => this.isRedisCall(base));
    const calls = direct.map((call) => call.arguments.map((argument) => this.operandOf(argument)));
    const callsInPieces = direct.map((call) => call.arguments.map((argument) => this.piecesOf(argument)));
    const areAllCommandsKnown =
      calls.every(([name]) => typeof name === 'object') && !this.escapes(direct.map(({ base }) => base));
    const data = this.dataIn(allCalls);
    const literals = nodes.filter((node) => node.type === 'StringLiteral').filter((node) => !data.has(node));
    const strings = literals.map(({ value }) => value as Bytes);
    const backDoor = this.variables.find(
      ({ name }) => BACK_DOORS.has(name) && !this.bindings.has(name),
    )?.name;
    return { calls, callsInPieces, strings: areAllCommandsKnown ? undefined : strings, backDoor };
  }

  /** `pcall(f, x)` is a call of `f`. */
  private withoutPcall(call: Call): Call {
    const [callee, ...rest] = call.arguments;
    return callee && this.nameOf(call.base) === 'pcall' ? { base: callee, arguments: rest } : call;
  }

  /** The expressions that are evidently no command's name: those that are compared, and the arguments that follow a name. */
  private dataIn(calls: readonly Call[]): Set<Node> {
    const compared = this.nodes
      .filter((node) => node.type === 'BinaryExpression')
      .filter(({ operator }) => operator === '==' || operator === '~=')
      .flatMap(({ left, right }) => [left, right]);
    const followingAName = calls
      .filter(({ base, arguments: [first] }) => this.isRedisCall(base) || first?.type === 'StringLiteral')
      .flatMap((call) => call.arguments.slice(1));
    return new Set([...compared, ...followingAName]);
  }

  /** The identifiers that name a variable, and not a member of a table. */
  private get variables(): Extract<Node, { type: 'Identifier' }>[] {
    const memberNames = new Set<Node>();
    for (const node of this.nodes) {
      if (node.type === 'MemberExpression') memberNames.add(node.identifier);
      if (node.type === 'TableKeyString') memberNames.add(node.key);
    }
    return this.nodes.filter((node) => node.type === 'Identifier').filter((node) => !memberNames.has(node));
  }

  /** Whether `redis` or one of its two functions is used in some other way than in the calls of `callees`. */
  private escapes(callees: readonly Node[]): boolean {
    const understood = new Set<Node | null | undefined>(callees);
    for (const node of this.nodes) {
      if (node.type === 'MemberExpression') understood.add(node.base);
      if (node.type !== 'LocalStatement') continue;
      for (const variable of node.variables) understood.add(variable).add(this.bindings.get(variable.name));
    }
    const members = this.nodes.filter((node) => node.type === 'MemberExpression');
    const isSuspect = (node: Expression): boolean => this.isRedis(node) || this.isRedisCall(node);
    return [...this.variables, ...members].some((node) => isSuspect(node) && !understood.has(node));
  }

  /**
   * The expression that a variable stands for, if it is bound once. `depth` stops a cycle such as `local redis =
   * redis`.
   */
  private resolved(expression: Expression, depth = 8): Expression {
    const value =
      expression.type === 'Identifier' && depth > 0 ? this.bindings.get(expression.name) : undefined;
    return value ? this.resolved(value, depth - 1) : expression;
  }

  private nameOf(expression: Expression): string {
    const node = this.resolved(expression);
    return node.type === 'Identifier' ? node.name : '';
  }

  private isRedis(expression: Expression): boolean {
    return REDIS_NAMES.has(this.nameOf(expression));
  }

  private isRedisCall(expression: Expression): boolean {
    const node = this.resolved(expression);
    return (
      node.type === 'MemberExpression' && this.isRedis(node.base) && /^p?call$/.test(node.identifier.name)
    );
  }

  private listOf(expression: Expression | undefined): 'KEYS' | 'ARGV' | undefined {
    const name = expression && this.nameOf(expression);
    return name === 'KEYS' || name === 'ARGV' ? name : undefined;
  }

  /** The pieces that `..` joins into an expression. `depth` stops a cycle such as `local name = name .. 'x'`. */
  private piecesOf(expression: Expression, depth = 8): Operand[] {
    const node = this.resolved(expression);
    const isJoined = node.type === 'BinaryExpression' && node.operator === '..';
    if (!isJoined || depth === 0) return [this.operandOf(node)];
    return [...this.piecesOf(node.left, depth - 1), ...this.piecesOf(node.right, depth - 1)];
  }

  private operandOf(expression: Expression): Operand {
    const node = this.resolved(expression);
    if (node.type === 'StringLiteral') return { text: node.value as Bytes };
    if (node.type === 'NumericLiteral') return { text: node.raw as Bytes };
    if (node.type === 'BinaryExpression' && node.operator === '..') return 'built';
    if (node.type === 'IndexExpression') {
      const from = this.listOf(node.base);
      if (from && node.index.type === 'NumericLiteral') return { from, index: node.index.value };
    }
    if (node.type === 'CallExpression' && this.nameOf(node.base) === 'unpack') {
      const [list, first] = node.arguments;
      const allOf = this.listOf(list);
      if (allOf && (!first || first.type === 'NumericLiteral')) return { allOf, index: first?.value ?? 1 };
    }
    return 'unknown';
  }
}

/** Undefined if the text is not Lua. */
export function readScript(text: Bytes): Reading | undefined {
  const nodes: Node[] = [];
  try {
    parse(text, {
      luaVersion: '5.1',
      encodingMode: 'pseudo-latin1',
      comments: false,
      onCreateNode: (node) => nodes.push(node),
    });
  } catch {
    return undefined;
  }
  return new Reader(nodes).read();
}
