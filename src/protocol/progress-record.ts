import type { StoredKey } from '../layout/stored-key';
import { type Bytes, toBytes, toText } from '../redis/bytes';
import type { Arg } from '../redis/command';
import type { WalkPosition } from '../redis/cursor-walk';
import { serverTime } from '../redis/nodes';
import { defineScript, NOW_MS, type Script } from '../redis/script';

// A move's *progress record* says which runner has the lease, whether the move is paused, and how far it has come.
// All of it is a hint: losing it costs only repeated work.

/**
 * What a runner is doing. A copy that keeps its source goes through `copy` and `verify`. A move in place, or a copy
 * that frees its source, has the one stage `move` instead. `revert` is any abort, and `close` is the closing of the new
 * shards.
 */
export type Stage = 'move' | 'copy' | 'verify' | 'revert' | 'close';

export interface Progress {
  readonly stage: Stage;
  /** Elements dealt with in this stage. */
  readonly done: number;
  readonly total: number;
  /** Elements a second, lately. */
  readonly rate: number;
  /** For the whole move; null while there is no rate to go by. */
  readonly timeLeftMs: number | null;
  /** Why the runner is holding back, if it is. */
  readonly waitingFor: string | null;
}

/** Where a runner that takes over can start. */
export interface Bookmark {
  readonly stage: 'copy' | 'verify';
  readonly done: number;
  readonly position: WalkPosition;
}

export interface Report {
  readonly progress?: Progress;
  readonly bookmark?: Bookmark;
}

export interface ProgressRecord {
  readonly runner: string | null;
  readonly paused: boolean;
  readonly report: Report;
}

/**
 * The head of every script on the record, which belongs to one move. Defines:
 * - progress, the record's key;
 * - move, the id of the move in the manifest, and isCurrent, whether the record is that move's;
 * - open(), which drops a record of another move, and answers whether ARGV[1] is the move under way;
 * - record(now), the reply: the runner if its lease has not ended, the pause flag, and the report.
 */
const RECORD = `${NOW_MS}
local progress = KEYS[3]
local manifest = cjson.decode(redis.call('GET', KEYS[2]) or '{"phase":"rest"}')
local isMoving = manifest.phase ~= 'rest' and manifest.phase ~= 'switching'
local move = isMoving and (manifest.target or manifest.home).id
local isCurrent = move and redis.call('HGET', progress, 'move') == move
local function open()
  if not isCurrent then redis.call('DEL', progress) end
  if move ~= ARGV[1] then return false end
  redis.call('HSET', progress, 'move', move)
  return true
end
local function record(now)
  local runner, leaseUntil, paused, report = unpack(redis.call('HMGET', progress, 'runner', 'leaseUntil', 'paused', 'report'))
  return { tonumber(leaseUntil or 0) > now and runner, paused, report }
end`;

/**
 * KEYS: 1 the user's key, 2 its manifest, 3 the record.
 * ARGV: 1 the id of the move's target, 2 the server's time.
 * Reply: the record, or nil if that move has none.
 */
const readScript = defineScript(
  'reads',
  RECORD,
  `return isCurrent and move == ARGV[1] and record(tonumber(ARGV[2]))`,
);

/**
 * Gives a runner the lease, unless another has it.
 * KEYS: 1 the user's key, 2 its manifest, 3 the record.
 * ARGV: 1 the id of the move's target, 2 the runner, 3 its lease in milliseconds, 4 its report or ''.
 * Reply: the record, or nil if that move is over.
 */
const renewScript = defineScript(
  'frees',
  RECORD,
  `if not open() then return false end
local now = nowMs(progress)
local holder = record(now)[1]
if not holder or holder == ARGV[2] then
  redis.call('HSET', progress, 'runner', ARGV[2], 'leaseUntil', string.format('%.0f', now + ARGV[3]))
  if ARGV[4] ~= '' then redis.call('HSET', progress, 'report', ARGV[4]) end
end
return record(now)`,
);

/**
 * KEYS: 1 the user's key, 2 its manifest, 3 the record.
 * ARGV: 1 the id of the move's target, 2 '1' to pause or '0' to resume.
 * Reply: the record, or nil if that move is over.
 */
const pauseScript = defineScript(
  'frees',
  RECORD,
  `if not open() then return false end
redis.call('HSET', progress, 'paused', ARGV[2])
return record(nowMs(progress))`,
);

function run<Reply>(script: Script, key: StoredKey, moveId: string, ...args: Arg[]): Promise<Reply> {
  return key.run(script, [moveId as Bytes, ...args], [key.names.progress]);
}

async function decode(request: Promise<(Bytes | null)[] | null>): Promise<ProgressRecord | undefined> {
  const reply = await request;
  if (!reply) return undefined;
  const [runner, paused, report] = reply;
  return {
    runner: runner ? toText(runner) : null,
    paused: paused === '1',
    report: report ? (JSON.parse(toText(report)) as Report) : {},
  };
}

export async function readRecord(key: StoredKey, moveId: string): Promise<ProgressRecord | undefined> {
  const now = await serverTime(key.connection, key.names.slot);
  return decode(run(readScript, key, moveId, now));
}

/** Takes or renews the lease if it is free. Undefined once the move is over. */
export function renewLease(
  key: StoredKey,
  moveId: string,
  runner: string,
  leaseMs: number,
  report?: Report,
): Promise<ProgressRecord | undefined> {
  const encodedReport = report ? toBytes(JSON.stringify(report)) : '';
  return decode(run(renewScript, key, moveId, toBytes(runner), leaseMs, encodedReport));
}

export function setPaused(
  key: StoredKey,
  moveId: string,
  paused: boolean,
): Promise<ProgressRecord | undefined> {
  return decode(run(pauseScript, key, moveId, Number(paused)));
}

/** Removes the record, unless it is that of a move under way. */
export async function dropFinishedRecord(key: StoredKey): Promise<void> {
  // No move has the empty id, so the script stops once it has dropped a stale record.
  await run(pauseScript, key, '', 0);
}
