import type { Bytes } from './bytes';
import type { Arg, Keyword } from './command';
import { effectOf } from './command-keys';

/**
 * What a script may do when the server is over maxmemory. A `grows` script is refused before it starts,
 * so it never stops halfway; the others always run. Only `reads` scripts run on a replica.
 */
export type MemoryUse = 'grows' | 'frees' | 'reads';

const SHEBANG: Record<MemoryUse, string> = {
  grows: '#!lua',
  frees: '#!lua flags=allow-oom',
  reads: '#!lua flags=no-writes',
};

/**
 * A script is always sent whole, by EVAL. Redis may forget a script at any time, and an EVALSHA that had to be sent
 * again would be overtaken by the calls behind it.
 */
export interface Script {
  readonly source: Bytes;
  /** Whether the script writes nothing, and so may also be sent by EVAL_RO. */
  readonly onlyReads?: boolean;
}

/** `parts` are ASCII Lua, joined in order. */
export function defineScript(use: MemoryUse, ...parts: string[]): Script {
  return { source: [SHEBANG[use], ...parts].join('\n') as Bytes, onlyReads: use === 'reads' };
}

/**
 * A script that only passes on a command of the caller's, which may read or write. It declares no flags, so Redis
 * judges that command as if it came alone: a replica runs a read, and a full server runs whatever needs no memory.
 */
export function relayScript(...parts: string[]): Script {
  return { source: parts.join('\n') as Bytes };
}

/** A script from `relayScript`, marked as only reading if the `command` that it is to pass on only reads. */
export function relaying({ source }: Script, command: string): Script {
  return { source, onlyReads: effectOf(command) === 'reads' };
}

/** One command of a transaction. */
export interface Piece {
  readonly name: Keyword;
  readonly args: readonly Arg[];
  /** What the caller gets, if that is not the piece's own reply. */
  readonly replyFrom?: (reply: unknown) => unknown;
}

/**
 * Lua that defines `nowMs(key)`, the server's time in epoch milliseconds. Some services refuse TIME in scripts, so the
 * clock is read off the TTL of `key`. A key that has none gets one for a moment and is then left as it was, so the
 * function may write.
 *
 * Call it once per script: two readings can fall on both sides of a deadline.
 */
export const NOW_MS = `
local function nowMs(key)
  local before = redis.call('PEXPIRETIME', key)
  if before >= 0 then return before - redis.call('PTTL', key) end
  if before == -1 then redis.call('PEXPIRE', key, 60000) else redis.call('SET', key, '', 'PX', 60000) end
  local now = redis.call('PEXPIRETIME', key) - 60000
  redis.call(before == -1 and 'PERSIST' or 'DEL', key)
  return now
end`;

/** Lua that defines `typeOf(key)`, which gives the reply of TYPE as a string. */
export const TYPE_OF = `
local function typeOf(key) return redis.call('TYPE', key).ok end`;
