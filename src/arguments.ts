import { KeyshardError } from './errors';

/** Names a value's kind for an error message. Text and objects are not shown: they may be private. */
export function describe(value: unknown): string {
  if (value === null || value === undefined || typeof value === 'number' || typeof value === 'boolean') {
    return String(value);
  }
  if (Array.isArray(value)) return 'an array';
  return typeof value === 'object' ? 'an object' : `a ${typeof value}`;
}

export function invalidArgument(message: string): KeyshardError {
  return new KeyshardError('INVALID_ARGUMENT', message);
}

/** Checks that the argument or option `name` is an integer from `min` to `max`. */
export function wholeNumber(
  name: string,
  value: unknown,
  min: number,
  max = Number.MAX_SAFE_INTEGER,
): number {
  if (typeof value === 'number' && Number.isInteger(value) && value >= min && value <= max) return value;
  const range =
    max === Number.MAX_SAFE_INTEGER ? `of ${min} or more` : `from ${min} to ${max.toLocaleString('en-US')}`;
  throw invalidArgument(`${name} must be a whole number ${range}, not ${describe(value)}.`);
}

/** Reads a safe integer that is given as a number or as a string of digits, since ioredis takes both. */
export function integer(name: string, value: unknown): number {
  const parsed = typeof value === 'string' && /^-?\d+$/.test(value) ? Number(value) : value;
  if (Number.isSafeInteger(parsed)) return parsed as number;
  throw invalidArgument(`${name} must be an integer, not ${describe(value)}.`);
}

/** The options that must be true or false wherever they occur. Unchecked, the text 'false' would count as true. */
const SWITCHES = new Set([
  'acceptEdits',
  'allDatabases',
  'allowDirectCalls',
  'allowStalls',
  'assumeNoEviction',
  'batches',
  'cache',
  'fresh',
  'fromIndex',
  'ignoreReplicas',
  'js',
  'purge',
  'replicas',
  'skipIrreversible',
  'unique',
]);

/** Refuses any option that is not `known`, since a misspelt one would otherwise be ignored in silence. */
export function onlyKnownOptions(owner: string, options: object, known: readonly string[]): void {
  if (typeof options !== 'object' || options === null) {
    throw invalidArgument(`${owner} takes an object of options, not ${describe(options)}.`);
  }
  for (const name in options) {
    if (!known.includes(name)) {
      throw invalidArgument(`${owner} has no option ${JSON.stringify(name)}. It takes ${known.join(', ')}.`);
    }
    const value = (options as Record<string, unknown>)[name];
    if (SWITCHES.has(name) && value !== undefined && typeof value !== 'boolean') {
      throw invalidArgument(`${name} must be true or false, not ${describe(value)}.`);
    }
  }
}

/** Checks that `value` is an array. Unchecked, a string would pass for a list of its characters. */
export function list<Item>(name: string, value: readonly Item[]): readonly Item[] {
  if (Array.isArray(value)) return value as Item[];
  throw invalidArgument(`${name} must be an array, not ${describe(value)}.`);
}

/** The items of a list that was given either as separate arguments or as one array, as ioredis allows. */
export function listFrom(call: string, args: readonly unknown[]): readonly unknown[] {
  if (args.length === 0) throw invalidArgument(`${call.toLowerCase()} needs at least one argument.`);
  return args.length === 1 && Array.isArray(args[0]) ? (args[0] as unknown[]) : args;
}

export function optionalBoolean(name: string, value: unknown): boolean | undefined {
  if (value === undefined || typeof value === 'boolean') return value;
  throw invalidArgument(`${name} must be true or false.`);
}
