import { createHash, randomUUID } from 'node:crypto';
import { elementsOf } from '../collections/placement';
import { KeyshardError } from '../errors';
import { FORMATS, parseRecord } from '../layout/formats';
import { KeyNames } from '../layout/names';
import { Renewal } from '../pacing/renewal';
import { type Bytes, toBytes, toText } from '../redis/bytes';
import type { Arg } from '../redis/command';
import type { Connection } from '../redis/connection';
import { quoted } from '../redis/quoting';
import { defineScript, NOW_MS, TYPE_OF } from '../redis/script';
import { Journal } from './journal';

export const DEFAULT_LEDGER = 'keyshard:migrations';

const LOCK_MS = 3000;
const RENEW_MS = 500;

/** What the ledger stores of one migration. */
export interface LedgerEntry {
  readonly format: number;
  readonly kind: string;
  readonly checksum: string;
  /** A migration that is `reverted` stays in the ledger only until its cleanup. */
  readonly state: 'applying' | 'applied' | 'reverting' | 'reverted';
  readonly cleanup: 'due' | 'done';
  /**
   * Set if `up` or `down` left no old copy. Cleanup still visits the migration's keys, because one that has been
   * deleted since may have left shards behind.
   */
  readonly keptNothing?: true;
  /**
   * The migration can no longer be reverted: cleanup has begun to free what `down` needs, or `up` discarded data and
   * kept no copy.
   */
  readonly isFinal?: boolean;
  /** Epoch milliseconds of the last change of state. */
  readonly at: number;
}

const STATES = ['applying', 'applied', 'reverting', 'reverted'];

/**
 * Reads the ledger. It checks one field before it reads them all, since a mistyped name may be that of a big hash.
 * KEYS: 1 the ledger.  No ARGV.
 * Reply: names and entries, as from HGETALL; or nil if the key is not a ledger.
 */
const readAll = defineScript(
  'reads',
  TYPE_OF,
  `local ledger = KEYS[1]
local keyType = typeOf(ledger)
if keyType == 'none' then return {} end
if keyType ~= 'hash' then return false end
local sample = redis.call('HRANDFIELD', ledger, 1, 'WITHVALUES')[2]
if not string.find(sample, '"checksum":', 1, true) then return false end
return redis.call('HGETALL', ledger)`,
);

/**
 * Takes, renews or releases the ledger's lock. If the caller has the lock, it can write one migration's entry in the
 * same step.
 * The lock key still names its last owner after its time is up. So a run that stalled may go on, provided that no other
 * run has taken the lock meanwhile.
 * KEYS: 1 the ledger, 2 its lock.
 * ARGV: 1 'TAKE' or 'KEEP', 2 the caller's id, 3 for how many milliseconds (0 releases the lock), and to write an
 * entry, 4 the migration's name, 5 the entry ('' deletes it).
 * Reply: 0 if the lock is not the caller's, otherwise 1.
 */
const underLock = defineScript(
  'frees',
  NOW_MS,
  `local ledger, lock = KEYS[1], KEYS[2]
local mode, caller, ms, name, entry = unpack(ARGV)
local now = nowMs(lock)
local owner, ownedUntil = unpack(redis.call('HMGET', lock, 'holder', 'until'))
if owner ~= caller and (mode == 'KEEP' or tonumber(ownedUntil or 0) > now) then return 0 end
if ms == '0' then return redis.call('DEL', lock) end
redis.call('HSET', lock, 'holder', caller, 'until', string.format('%.0f', now + ms))
if entry == '' then
  redis.call('HDEL', ledger, name)
elseif entry then
  redis.call('HSET', ledger, name, entry)
end
return 1`,
);

export function migrationId(name: string): string {
  return createHash('sha256').update(name).digest('hex').slice(0, 12);
}

/** Which migrations have run: a hash in Redis, with a lock that a dead run loses within 3 s. */
export class Ledger {
  private readonly names: KeyNames;
  private readonly runId = randomUUID() as Bytes;
  private renewal: Renewal | undefined;
  /** Until when the lock is certain to be this run's. */
  private lockedUntil = 0;

  constructor(
    private readonly connection: Connection,
    key = DEFAULT_LEDGER,
  ) {
    this.names = new KeyNames(connection.fullKey(key));
  }

  get key(): Bytes {
    return this.names.key;
  }

  journal(name: string): Journal {
    return new Journal(this.connection, this.names, migrationId(name));
  }

  async entries(): Promise<Map<string, LedgerEntry>> {
    const flat = await this.connection.run<Bytes[] | null>(readAll, this.names.slot, [this.key]);
    if (!flat) throw notALedger(this.key);
    const entries = new Map<string, LedgerEntry>();
    for (const [name, json] of elementsOf(flat, 2)) {
      const entry = parseRecord('ledger', toText(json), 'The migration ledger', isEntry);
      if (!entry) throw notALedger(this.key);
      entries.set(toText(name), entry);
    }
    return entries;
  }

  async tryLock(): Promise<boolean> {
    if (!(await this.locked('TAKE', LOCK_MS))) return false;
    this.renewal = new Renewal(RENEW_MS, () => this.locked('KEEP', LOCK_MS));
    return true;
  }

  /** Throws if this run has lost the lock. It sends nothing to Redis while the renewals succeed. */
  async assertLocked(): Promise<void> {
    if (performance.now() <= this.lockedUntil) return;
    if (!(await this.locked('KEEP', LOCK_MS))) throw lockLost();
  }

  async write(name: string, entry: Omit<LedgerEntry, 'format'> | null): Promise<void> {
    const text = entry ? toBytes(JSON.stringify({ ...entry, format: FORMATS.ledger })) : '';
    if (!(await this.locked('KEEP', LOCK_MS, toBytes(name), text))) throw lockLost();
  }

  async unlock(): Promise<void> {
    this.renewal?.stop();
    await this.locked('KEEP', 0).catch(() => undefined);
  }

  private async locked(mode: 'TAKE' | 'KEEP', ms: number, ...write: Arg[]): Promise<boolean> {
    const sentAt = performance.now();
    const keys = [this.key, this.names.companion('lock')];
    const reply = await this.connection.run(underLock, this.names.slot, keys, [
      mode,
      this.runId,
      ms,
      ...write,
    ]);
    const isOurs = Number(reply) === 1;
    this.lockedUntil = isOurs ? sentAt + ms : 0;
    return isOurs;
  }
}

function isEntry({ kind, state }: LedgerEntry): boolean {
  return typeof kind === 'string' && STATES.includes(state);
}

function notALedger(key: Bytes): KeyshardError {
  return new KeyshardError(
    'WRONG_TYPE',
    `${quoted(key)} holds other data, and is not a migration ledger. Nothing was run. Choose another name for the ledger.`,
  );
}

function lockLost(): KeyshardError {
  return new KeyshardError(
    'MOVE_STOPPED',
    'This run stalled, and another one took over the migrations. Run the same command again.',
  );
}
