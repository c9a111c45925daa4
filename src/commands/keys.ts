import { LEASE_MS } from '../collections/layout-cache';
import { changeFenceTtl, changeTtl, NO_KEY, readTtl, removeKey, typeOfKey } from '../collections/life';
import { LiveKey } from '../collections/live-key';
import type { Effect } from '../collections/placement';
import { renameKey } from '../collections/rename';
import { KeyshardError } from '../errors';
import { sum } from '../quantities';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { fanOutOver } from '../redis/fan-out';
import { serverTime } from '../redis/nodes';
import { quoted } from '../redis/quoting';
import type { Caller, Command, Commands, Direct, Reply, Shape } from './command';
import { allKeys, CommandError, integerIn, refuse } from './parsing';
import { ttlStaging } from './staging';

const CLOCK_DOUBT_MS = 10_000;
const NO_CONDITIONS = new Set<string>();

function keyAt({ connection, onlyType }: Caller, name: Bytes): LiveKey {
  return new LiveKey(connection, name, onlyType);
}

function onPlain(key: LiveKey, name: Keyword): Direct {
  return { key, worksAt: (whereabouts) => whereabouts === null, send: () => key.sendIfPlain(name) };
}

function onKey(
  shape: Shape,
  run: (key: LiveKey, name: Keyword) => Promise<Reply>,
  effect: Effect = 'read',
): Command {
  return {
    arity: 2,
    effect,
    prepare(args, caller, name) {
      const key = keyAt(caller, args[0]!);
      const staging =
        name === 'TYPE' ? undefined : ttlStaging(key, { name, args: [] }, effect === 'read' ? NO_KEY : 0);
      return { shape, direct: onPlain(key, name), staging, run: () => run(key, name) };
    },
  };
}

/** Its reply is the sum over its keys. */
function onEachKey(effect: Effect, native: Keyword, run: (key: LiveKey) => Promise<number>): Command {
  return {
    arity: -2,
    effect,
    keys: allKeys,
    prepare(args, caller) {
      const keys = (effect === 'read' ? args : [...new Set(args)]).map((name) => keyAt(caller, name));
      return {
        shape: 'integer',
        direct: args.length === 1 ? onPlain(keys[0]!, native) : undefined,
        run: async () => sum(await fanOutOver(keys, run)),
      };
    },
  };
}

function conditionsIn(words: Bytes[]): Set<string> {
  const unknown = words.find((word) => !/^(NX|XX|GT|LT)$/i.test(word));
  if (unknown !== undefined) refuse(`Unsupported option ${unknown}`);
  const conditions = new Set(words.map((word) => word.toUpperCase()));
  if (conditions.has('NX') && conditions.size > 1) {
    refuse('NX and XX, GT or LT options at the same time are not compatible');
  }
  if (conditions.has('GT') && conditions.has('LT')) {
    refuse('GT and LT options at the same time are not compatible');
  }
  return conditions;
}

/** For a time that has passed. Redis would free a big key on its main thread, and leave a sharded key's shards. */
async function expireNow(key: LiveKey, conditions: Set<string>): Promise<number> {
  if (conditions.size > 0) {
    const hasTtl = (await readTtl(key, 'PTTL')) >= 0;
    if (conditions.has('GT') || conditions.has(hasTtl ? 'NX' : 'XX')) return 0;
  }
  return removeKey(key);
}

function expiry(unitMs: number, isAbsolute: boolean): Command {
  return {
    arity: -3,
    effect: 'shrink',
    prepare([first, ...args], caller, name) {
      const [key, change] = [keyAt(caller, first!), { name, args }];
      const conditions = args.length > 1 ? conditionsIn(args.slice(1)) : NO_CONDITIONS;
      const ms = integerIn(args[0]) * unitMs;
      const exactMs = BigInt(args[0]!) * BigInt(unitMs);
      if (exactMs !== BigInt.asIntN(64, exactMs)) {
        refuse(`invalid expire time in '${name.toLowerCase()}' command`);
      }
      // Only a time near this process's own clock is worth asking the server about.
      const leftMs = isAbsolute ? ms - Date.now() - CLOCK_DOUBT_MS : ms;
      const run = async (): Promise<number> => {
        const hasPassed = leftMs <= 0 && (!isAbsolute || ms <= (await serverTime(key.connection, key.slot)));
        return hasPassed ? expireNow(key, conditions) : changeTtl(key, change);
      };
      const direct: Direct = {
        key,
        worksAt: (layout) => (layout ? layout.ttl !== null && leftMs >= LEASE_MS : leftMs > 0),
        send: (layout) => (layout ? changeFenceTtl(key, layout, change) : key.sendIfPlain(name, args)),
      };
      return { shape: 'integer', direct, run, staging: leftMs > 0 ? ttlStaging(key, change, 0) : undefined };
    },
  };
}

function renaming(ifAbsent: boolean): Command {
  return {
    arity: 3,
    effect: 'shrink',
    keys: allKeys,
    prepare: ([from, to], caller) => ({
      shape: ifAbsent ? 'integer' : 'status',
      async run() {
        const source = keyAt(caller, from!);
        // A wrapper renames only a key of its own type.
        if (caller.onlyType) await typeOfKey(source);
        const outcome = await renameKey(
          source,
          new LiveKey(caller.connection, to!),
          ifAbsent,
          caller.moveWaitMs,
        );
        if (outcome === 'missing') throw new CommandError('ERR no such key', { cause: noSuchKey(from!) });
        return ifAbsent ? Number(outcome === 'renamed') : ('OK' as Bytes);
      },
    }),
  };
}

async function countIfPresent(key: LiveKey): Promise<number> {
  return Number((await typeOfKey(key)) !== 'none');
}

function noSuchKey(name: Bytes): KeyshardError {
  return new KeyshardError(
    'KEY_NOT_FOUND',
    `ERR no such key: ${quoted(name)} does not exist, so it cannot be renamed.`,
  );
}

export const KEY_COMMANDS: Commands = {
  DEL: onEachKey('shrink', 'UNLINK', removeKey),
  EXISTS: onEachKey('read', 'EXISTS', countIfPresent),
  EXPIRE: expiry(1000, false),
  EXPIREAT: expiry(1000, true),
  EXPIRETIME: onKey('integer', readTtl),
  PERSIST: onKey('integer', (key, name) => changeTtl(key, { name, args: [] }), 'shrink'),
  PEXPIRE: expiry(1, false),
  PEXPIREAT: expiry(1, true),
  PEXPIRETIME: onKey('integer', readTtl),
  PTTL: onKey('integer', readTtl),
  RENAME: renaming(false),
  RENAMENX: renaming(true),
  TOUCH: onEachKey('read', 'TOUCH', countIfPresent),
  TTL: onKey('integer', readTtl),
  TYPE: onKey('status', (key) => typeOfKey(key) as Promise<Bytes>),
  UNLINK: onEachKey('shrink', 'UNLINK', removeKey),
};
