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
  /** It writes nothing, and so may go by EVAL_RO too. */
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

/** A relay script, for one call in which it passes on `command`. */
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
 * Some services refuse TIME in scripts, so the clock is read off a TTL of `key`, which is left as it was. It may write.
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

export const TYPE_OF = `
local function typeOf(key) return redis.call('TYPE', key).ok end`;
