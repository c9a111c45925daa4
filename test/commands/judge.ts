// Decides whether a reply is one that Redis could have given, by running the same call on a real Redis.
import assert from 'node:assert/strict';
import type { Redis } from 'ioredis';
import type { CommandLine } from './arguments';

const UNORDERED = ['HKEYS', 'HVALS', 'SMEMBERS', 'SINTER', 'SUNION', 'SDIFF'];
const LOOKUP: Record<string, string> = {
  HRANDFIELD: 'HGET',
  SRANDMEMBER: 'SISMEMBER',
  ZRANDMEMBER: 'ZSCORE',
};
/** The oracle gets each call later than the server under test does. */
const CLOCK_DOUBT_MS = 30_000;
const READ_ALL: Record<string, string[]> = {
  hash: ['HGETALL'],
  set: ['SMEMBERS'],
  zset: ['ZRANGE', '0', '-1', 'WITHSCORES'],
  string: ['TYPE'],
  none: ['EXISTS'],
};

/** The calls that show a key's contents and its TTL. */
export async function linesThatReadAll(oracle: Redis, key: string): Promise<CommandLine[]> {
  const [command, ...args] = READ_ALL[await oracle.type(key)]!;
  return [
    [command!, key, ...args],
    ['TTL', key],
  ];
}

function pairsOf(flat: unknown[]) {
  return flat.flatMap((item, at) => (at % 2 === 0 ? [[item, flat[at + 1]]] : []));
}

function withNumbers(item: any): any {
  if (Array.isArray(item)) return item.map(withNumbers);
  return /^-?\d+\.\d{5,}$/.test(item) ? Number(item) : item;
}

/** Integers as digits, and without what Redis leaves open: some orders, and the sign of zero. */
export function comparable([name, ...args]: readonly string[], reply: any): unknown {
  const plain = (item: any): any =>
    Array.isArray(item) ? item.map(plain) : item === null ? null : String(item).replace(/^-0$/, '0');
  const items = plain(reply);
  const distinct = (list: unknown[]) => [...new Set(list.map((item) => JSON.stringify(item)))].sort();
  if (name === 'HGETALL') return pairsOf(items).map(String).sort();
  if (name === 'SSCAN' || (name?.endsWith('SCAN') && /^NO/.test(args.at(-1)!))) return distinct(items[1]);
  if (name === 'HSCAN') return distinct(pairsOf(items[1]));
  if (name === 'ZSCAN')
    return distinct(pairsOf(items[1]).map(([member, score]) => [member, Number(score) || score]));
  // A client that maps RESP3 gives a position as numbers.
  if (name?.startsWith('GEO')) return withNumbers(items);
  return UNORDERED.includes(name!) ? items.sort() : items;
}

export async function scanToTheEnd(send: (line: CommandLine) => Promise<any>, line: CommandLine) {
  if (!/^[HSZ]SCAN$/.test(line[0])) return send(line);
  const items = [];
  for (let cursor = line[2]!; ;) {
    const page = await send(line.length > 2 ? (line.with(2, cursor) as CommandLine) : line);
    items.push(...page[1]);
    if ((cursor = page[0]) === '0') return ['0', items];
  }
}

/** With GT, the TTL that a key was last given is greater only if a millisecond has passed since. */
async function hangsOnTheClock(oracle: Redis, [name, key, time, ...flags]: CommandLine) {
  const unitMs = { EXPIRE: 1000, PEXPIRE: 1 }[name];
  if (!unitMs || !flags.some((flag) => flag.toUpperCase() === 'GT')) return false;
  const leftMs = Number(await oracle.pttl(key!));
  return leftMs > 0 && Math.abs(Number(time) * unitMs - leftMs) < CLOCK_DOUBT_MS;
}

/** `oracle` speaks RESP2, with `stringNumbers`. */
export async function judge(oracle: Redis, line: CommandLine, outcome: PromiseSettledResult<any>) {
  const [name, key] = line as [string, string];
  const raw = ([command, ...args]: CommandLine): Promise<any> => oracle.call(command, args);
  const context = `${line.join(' ')} gave ${outcome.status === 'fulfilled' ? String(outcome.value) : outcome.reason.stack}`;

  if (name === 'SPOP' && outcome.status === 'fulfilled') {
    const popped = [outcome.value ?? []].flat();
    assert.equal(popped.length, Math.min(Number(line[2] ?? 1), Number(await oracle.scard(key))), context);
    assert.equal(Array.isArray(outcome.value), line.length === 3, context);
    return assert.equal(popped.length && Number(await oracle.srem(key, popped)), popped.length, context);
  }
  // A key on the move cannot be renamed, and then nothing has changed.
  if (
    name.startsWith('RENAME') &&
    outcome.status === 'rejected' &&
    (outcome.reason.code ?? outcome.reason.message).includes('MOVE_IN_PROGRESS')
  )
    return;
  const mayGoEitherWay = await hangsOnTheClock(oracle, line);
  const [due] = await Promise.allSettled([scanToTheEnd(raw, line)]);
  if (due.status === 'rejected' || outcome.status === 'rejected') {
    const [expected, actual] = [due, outcome].map((one) =>
      // A server that lacks a command quotes its name as it was spelt.
      one.status === 'rejected'
        ? one.reason.message.replace(/^ERR unknown command '\w+'/, 'ERR unknown command')
        : 'no error',
    );
    // A wrapper's error adds to Redis's words, or names the kind of key in place of them.
    const isWrapped = outcome.status === 'rejected' && outcome.reason.name === 'KeyshardError';
    const start = expected.startsWith('WRONGTYPE') ? 'WRONGTYPE' : expected;
    return assert.equal(
      isWrapped && actual.startsWith(start) ? expected : actual,
      expected,
      `${context}, not ${expected}`,
    );
  }
  if (mayGoEitherWay) return assert.match(String(outcome.value), /^[01]$/, context);
  if (name in LOOKUP) {
    const [drawn, dueDrawn] = [outcome.value, due.value].map((reply) => [reply ?? []].flat()) as [
      any[],
      any[],
    ];
    assert.deepEqual(
      [Array.isArray(outcome.value), drawn.length],
      [Array.isArray(due.value), dueDrawn.length],
      context,
    );
    const elements = line.length === 4 ? pairsOf(drawn) : drawn.map((field) => [field]);
    if (Number(line[2]) > 0)
      assert.equal(new Set(elements.map(([field]) => field)).size, elements.length, context);
    for (const [field, value] of elements) {
      const stored = await raw([LOOKUP[name]!, key, field]);
      assert.ok(name === 'SRANDMEMBER' ? stored === '1' : stored !== null, context);
      if (value !== undefined) assert.equal(comparable([], value), comparable([], stored), context);
    }
    return;
  }
  if (/TTL$|TIME$/.test(name)) {
    const doubt = CLOCK_DOUBT_MS / (/^H?P/.test(name) ? 1 : 1000);
    const [times, dueTimes] = [outcome.value, due.value].map((reply) => [reply].flat().map(Number)) as [
      number[],
      number[],
    ];
    const settled = times.map((time, at) =>
      time > 0 && Math.abs(time - dueTimes[at]!) < doubt ? dueTimes[at] : time,
    );
    return assert.deepEqual(settled, dueTimes, `${context}, not ${due.value}`);
  }
  assert.deepEqual(
    comparable(line, outcome.value),
    comparable(line, due.value),
    `${context}, not ${due.value}`,
  );
}
