import { LEASE_MS } from '../collections/layout-cache';
import { changeFenceTtl, changeTtl, NO_KEY, readTtl, removeKey, typeOfKey } from '../collections/life';
import { LiveKey } from '../collections/live-key';
import type { Effect } from '../collections/placement';
import { renameKey, renamePlain, type Renaming } from '../collections/rename';
import { KeyshardError } from '../errors';
import { sum } from '../quantities';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { CommandError } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { serverTime } from '../redis/nodes';
import { quoted } from '../redis/quoting';
import type { Reply } from '../redis/replies';
import type { Caller, Command, Commands, Direct } from './command';
import { allKeys, integerIn, refuse } from './parsing';
import { ttlStaging } from './staging';

// Commands that work on a key of any type: its existence, its TTL and its name.

/** How far this process's clock may be from the server's. */
const CLOCK_DOUBT_MS = 10_000;
const EXPIRY_CONDITIONS: ReadonlySet<string> = new Set(['NX', 'XX', 'GT', 'LT']);
const NO_CONDITIONS: ReadonlySet<string> = new Set();

function keyAt({ connection, onlyType }: Caller, name: Bytes): LiveKey {
  return new LiveKey(connection, name, onlyType);
}

/** The direct form of a command whose only argument is the key. It serves only a plain key. */
function onPlain(key: LiveKey, name: Keyword): Direct {
  return { key, worksAt: (whereabouts) => whereabouts === null, send: () => key.sendIfPlain(name) };
}

const TYPE: Command = {
  arity: 2,
  effect: 'read',
  prepare(args, caller, name) {
    const key = keyAt(caller, args[0]!);
    return { shape: 'status', direct: onPlain(key, name), run: () => typeOfKey(key) as Promise<Bytes> };
  },
};

/** TTL, PTTL, EXPIRETIME and PEXPIRETIME. */
const READ_TTL: Command = {
  arity: 2,
  effect: 'read',
  prepare(args, caller, name) {
    const key = keyAt(caller, args[0]!);
    return {
      shape: 'integer',
      direct: onPlain(key, name),
      staging: ttlStaging(key, { name, args: [] }, NO_KEY),
      run: () => readTtl(key, name),
    };
  },
};

const PERSIST: Command = {
  arity: 2,
  effect: 'shrink',
  prepare(args, caller, name) {
    const key = keyAt(caller, args[0]!);
    const change = { name, args: [] };
    return {
      shape: 'integer',
      direct: onPlain(key, name),
      staging: ttlStaging(key, change, 0),
      run: () => changeTtl(key, change),
    };
  },
};

/** A command that replies with the sum of `run` over its keys. A lone plain key gets the command `native` instead. */
function onEachKey(effect: Effect, native: Keyword, run: (key: LiveKey) => Promise<number>): Command {
  return {
    arity: -2,
    effect,
    keys: allKeys,
    prepare(args, caller) {
      // A key that is named twice counts twice in EXISTS, but can be deleted only once.
      const names = effect === 'read' ? args : [...new Set(args)];
      const keys = names.map((name) => keyAt(caller, name));
      return {
        shape: 'integer',
        direct: args.length === 1 ? onPlain(keys[0]!, native) : undefined,
        run: async () => sum(await fanOutOver(keys, run)),
      };
    },
  };
}

/** Reads the words that may follow the time in EXPIRE and its relatives. */
function conditionsIn(words: Bytes[]): ReadonlySet<string> {
  const unknown = words.find((word) => !EXPIRY_CONDITIONS.has(word.toUpperCase()));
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

/** Reads the time in the command `name`, in milliseconds. Redis refuses one that does not fit 64 bits. */
function millisecondsIn(time: Bytes, unitMs: number, name: Keyword): number {
  const ms = integerIn(time) * unitMs;
  const exactMs = BigInt(time) * BigInt(unitMs);
  const fits = exactMs === BigInt.asIntN(64, exactMs);
  if (!fits) refuse(`invalid expire time in '${name.toLowerCase()}' command`);
  return ms;
}

/**
 * Deletes a key that is told to expire at a time that has passed. Redis itself would free a big key on the main
 * thread, and would leave a sharded key's shards behind.
 */
async function expireNow(key: LiveKey, conditions: ReadonlySet<string>): Promise<number> {
  if (conditions.size > 0) {
    const hasTtl = (await readTtl(key, 'PTTL')) >= 0;
    if (conditions.has('GT') || conditions.has(hasTtl ? 'NX' : 'XX')) return 0;
  }
  return removeKey(key);
}

/** EXPIRE and its relatives. An absolute time counts from the epoch, and any other from now. */
function expiry({ unitMs, isAbsolute }: { unitMs: number; isAbsolute: boolean }): Command {
  return {
    arity: -3,
    effect: 'shrink',
    prepare([keyName, ...args], caller, name) {
      const key = keyAt(caller, keyName!);
      const change = { name, args };
      const conditions = args.length > 1 ? conditionsIn(args.slice(1)) : NO_CONDITIONS;
      const ms = millisecondsIn(args[0]!, unitMs, name);
      // The key has at least this long to live, even if the server's clock is ahead of ours.
      const leftMs = isAbsolute ? ms - Date.now() - CLOCK_DOUBT_MS : ms;
      const isInFuture = leftMs > 0;

      const run = async (): Promise<number> => {
        if (isInFuture) return changeTtl(key, change);
        const hasPassed = !isAbsolute || ms <= (await serverTime(key.connection, key.slot));
        return hasPassed ? expireNow(key, conditions) : changeTtl(key, change);
      };
      const direct: Direct = {
        key,
        // On a sharded key, one command is enough only if the key has a TTL already, and the new TTL is no shorter
        // than the life of a cached layout.
        worksAt: (layout) => (layout ? layout.ttl !== null && leftMs >= LEASE_MS : isInFuture),
        send: (layout) => (layout ? changeFenceTtl(key, layout, change) : key.sendIfPlain(name, args)),
      };
      return { shape: 'integer', direct, run, staging: isInFuture ? ttlStaging(key, change, 0) : undefined };
    },
  };
}

/** RENAME, or with `ifAbsent` RENAMENX. */
function renaming({ ifAbsent }: { ifAbsent: boolean }): Command {
  return {
    arity: 3,
    effect: 'shrink',
    keys: allKeys,
    prepare([from, to], caller) {
      const source = keyAt(caller, from!);
      const target = new LiveKey(caller.connection, to!);
      const replyTo = (outcome: Renaming): Reply => {
        if (outcome === 'missing') throw new CommandError('ERR no such key', { cause: noSuchKey(from!) });
        return ifAbsent ? Number(outcome === 'renamed') : ('OK' as Bytes);
      };
      // A wrapper renames only a key of its own type, and reading the type fails for any other.
      const run = async (): Promise<Reply> => {
        if (caller.onlyType) await typeOfKey(source);
        return replyTo(await renameKey(source, target, ifAbsent, caller.moveWaitMs));
      };
      const whilePlain = async (): Promise<Reply> => {
        if (caller.onlyType) await source.sendIfPlain('TYPE');
        return replyTo(await renamePlain(source, target, ifAbsent));
      };
      return { shape: ifAbsent ? 'integer' : 'status', run, whilePlain };
    },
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
  EXPIRE: expiry({ unitMs: 1000, isAbsolute: false }),
  EXPIREAT: expiry({ unitMs: 1000, isAbsolute: true }),
  EXPIRETIME: READ_TTL,
  PERSIST,
  PEXPIRE: expiry({ unitMs: 1, isAbsolute: false }),
  PEXPIREAT: expiry({ unitMs: 1, isAbsolute: true }),
  PEXPIRETIME: READ_TTL,
  PTTL: READ_TTL,
  RENAME: renaming({ ifAbsent: false }),
  RENAMENX: renaming({ ifAbsent: true }),
  TOUCH: onEachKey('read', 'TOUCH', countIfPresent),
  TTL: READ_TTL,
  TYPE,
  UNLINK: onEachKey('shrink', 'UNLINK', removeKey),
};
