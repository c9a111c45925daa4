import { invalidArgument } from '../../arguments';
import { hasCode, messageOf } from '../../errors';
import { CHUNKS_POINTER } from '../../layout/kinds';
import { KeyNames } from '../../layout/names';
import { exactlyOnce } from '../../layout/once';
import { collectorOf, listerOf } from '../../protocol/collector/collector';
import { deadlineIn, type Subject } from '../../protocol/collector/entries';
import { type Bytes, NO_BYTES } from '../../redis/bytes';
import type { Arg } from '../../redis/command';
import type { Connection } from '../../redis/connection';
import { isConnectionFailure, isReplyError } from '../../redis/failures';
import { quoted } from '../../redis/quoting';
import type { Script } from '../../redis/script';
import {
  chunkGone,
  chunkKey,
  type Chunks,
  chunksIn,
  freshId,
  IN_REDIS_FORMAT,
  newChunksGone,
  pointerTo,
  type ValuePlace,
} from './chunks';
import type { Source } from './pieces';
import { Pin } from './pin';
import { readChunks, readParts } from './reading';
import * as scripts from './scripts';
import { Staging } from './staging';
import { GONE, NO_TTL, StoredParts, type Sweep, type ValueStore } from './stored-parts';

export const DEFAULT_GRACE_MS = 60_000;

/** A chunked string's kind in the collector's index. */
export const CHUNKED_STRING = 'string';

/** What is at a string's key, at one instant. */
export interface StringState {
  readonly form: 'none' | 'plain' | 'chunked';
  /** The key's chunks; if it is not chunked, those that it has left behind. */
  readonly chunks?: Chunks;
  readonly size: number;
  /** Only if it was asked for. */
  readonly plainValue?: Bytes;
  /** A migration is making the string plain, so a write is to store a plain string too. */
  readonly isMerging: boolean;
  /** Set if the key is neither a string nor chunked. */
  readonly otherKind?: string;
  /** An earlier release has given its chunks a TTL. */
  readonly chunksExpire?: boolean;
  /** The key's own, in epoch milliseconds. */
  readonly deadline: number | null;
  /** The form and the registry as the script gave them. A commit goes ahead only if they are still the same. */
  readonly expected: [form: Bytes, registered: Bytes];
}

type StateReply = [
  form: Bytes,
  registered: Bytes | null,
  isMerging?: number,
  length?: number | null,
  value?: Bytes | null,
  chunksExpire?: number | null,
  deadline?: Bytes,
];

/** New data that is in Redis under a short TTL, and not yet the key's value. */
export interface Staged {
  readonly chunks: Chunks;
  readonly place: ValuePlace;
  isCommitted: boolean;
}

/** A version that stays while it is read, even if it is replaced. */
export interface PinnedVersion {
  pieces(): AsyncGenerator<Buffer>;
  release(): void;
}

/** What the writer of a version passes in place of a reader's id, when it pins that version. */
const NO_READER = '';

/** The stores that have had their one warning. */
const warned = new WeakSet<ValueStore>();

/** The keys of one big string. They share a slot, so that a new version replaces the old in one step. */
export class StoredString {
  private readonly names: KeyNames;
  readonly parts: StoredParts | undefined;

  constructor(
    private readonly connection: Connection,
    readonly key: Bytes,
    private readonly graceMs = DEFAULT_GRACE_MS,
    private readonly store?: ValueStore,
  ) {
    this.parts = store && new StoredParts(connection, key, store);
    this.names = new KeyNames(key);
  }

  get label(): string {
    return quoted(this.key);
  }

  /** Its entry in the collector's index. */
  get subject(): Subject {
    return { kind: CHUNKED_STRING, key: this.key };
  }

  /** The key with a copy of the pointer, by which the chunks are found once the user's key is gone. */
  get registry(): Bytes {
    return this.names.companion('chunks');
  }

  chunkKeys({ id, count }: Pick<Chunks, 'id' | 'count'>): Bytes[] {
    return Array.from({ length: count }, (_, index) => chunkKey(this.names, id, index));
  }

  async readState({ withPlainValue = false } = {}): Promise<StringState> {
    const keys = [this.mergingFlag, this.names.companion('counter')];
    const reply = await this.run<StateReply>(scripts.readState, keys, [Number(withPlainValue)]);
    const [form, registered, isMerging, length, value, chunksExpire, deadline = NO_TTL] = reply;
    const isChunked = form.startsWith(CHUNKS_POINTER);
    const pointer = isChunked ? form : registered;
    const chunks = pointer === null ? undefined : chunksIn(pointer, this.label);
    const common = {
      chunks,
      isMerging: Number(isMerging) === 1,
      deadline: deadlineIn(deadline),
      expected: [form, registered ?? NO_BYTES] satisfies StringState['expected'],
    };
    if (isChunked) {
      return { ...common, form: 'chunked', size: chunks!.size, chunksExpire: Boolean(chunksExpire) };
    }
    return {
      ...common,
      form: form === 'string' ? 'plain' : 'none',
      size: Number(length ?? 0),
      plainValue: value ?? undefined,
      otherKind: form === 'string' || form === 'none' ? undefined : form,
    };
  }

  /**
   * For a chunked value that is in use: tells the collector's index its deadline, and takes an earlier release's TTL off
   * its chunks. Usually neither is needed, and nothing is sent.
   */
  async bringIntoStep({ chunks, expected: [pointer], deadline, chunksExpire }: StringState): Promise<void> {
    const listing = listerOf(this.connection).noteAlive(this.subject, { life: '', deadline });
    if (listing) await Promise.all([listing, this.parts?.lookAtSoon(chunks!.id, chunks!.parts ?? 0)]);
    if (chunksExpire) await this.run(scripts.keepChunks, this.chunkKeys(chunks!), [pointer]);
  }

  /** Rejects with VERSION_GONE if the present version lacks a chunk. */
  async assertWhole(): Promise<void> {
    const { form, chunks } = await this.readState();
    if (form !== 'chunked') return;
    const found = await this.connection.send<number>(this.names.slot, 'EXISTS', this.chunkKeys(chunks!));
    if (found >= chunks!.count) return;
    // The version may just have been replaced.
    const latest = await this.readState();
    if (latest.chunks?.id === chunks!.id) throw chunkGone(this.key);
  }

  /** The bytes of a version. Rejects with VERSION_GONE if a chunk is missing. */
  read(chunks: Chunks, pin?: Pin): AsyncGenerator<Buffer> {
    const { connection, names } = this;
    return chunks.parts === undefined
      ? readChunks(connection, names, chunks, pin)
      : readParts(connection, names, this.requireParts(), chunks, pin);
  }

  /** Removes from the store what is no longer any key's value, and resolves to the number of parts. */
  async sweepStore(buckets: Bytes[], terms: Partial<Sweep> = {}): Promise<number> {
    const { connection, graceMs } = this;
    const leftMs = (key: Bytes, id: string): Promise<number> =>
      new StoredString(connection, key).timeLeftOf(id);
    // One more sweep, when the grace is over, removes the parts that this one finds gone.
    let again: NodeJS.Timeout | undefined;
    const onGone = (): void => {
      if (again) return;
      again = setTimeout(() => {
        void this.sweepUnasked(buckets);
      }, graceMs + 10).unref();
    };
    return this.requireParts().sweep(buckets, { leftMs, graceMs, onGone, ...terms });
  }

  /**
   * A sweep that no caller asked for. It never rejects, since a later sweep finds what it misses. But a store that
   * cannot delete would fill up unseen, so that gives a warning.
   */
  async sweepUnasked(buckets: Bytes[]): Promise<void> {
    await this.sweepStore(buckets).catch((error: unknown) => {
      if (!hasCode(error, 'STORE_FAILED') || warned.has(this.store!)) return;
      warned.add(this.store!);
      process.emitWarning(`An old version was not removed. ${messageOf(error)}`, {
        code: 'KEYSHARD_STORE_ERROR',
      });
    });
  }

  /** Pins a version, so that it stays while it is read. Undefined on a replica, since a pin is a write. */
  async pinForReading(chunks: Chunks): Promise<PinnedVersion | undefined> {
    const { id, count } = chunks;
    const reader = freshId();
    const pin = new Pin(() => this.runOnVersion(scripts.keepAlive, id, count, reader), this.graceMs);
    try {
      await pin.keepAlive();
    } catch (error) {
      pin.drop();
      if (isReplyError(error, 'READONLY')) return undefined;
      throw error;
    }
    return {
      pieces: () => this.read(chunks, pin),
      release: () => {
        pin.drop();
        this.runOnVersion(scripts.release, id, count, reader)
          .then(() => this.sweepPartsOf(chunks))
          .catch(() => undefined);
      },
    };
  }

  /**
   * Writes `source` beside the present value, in the form that `place` asks for, and passes the result to `use`. Unless
   * `use` commits it, it is removed again. It becomes a new version, unless `version` names the one that it is a copy
   * of.
   */
  async stage<Result>(
    source: Source,
    place: ValuePlace,
    version: string | undefined,
    use: (staged: Staged) => Promise<Result>,
  ): Promise<Result> {
    const parts = place === 'store' ? this.requireParts() : undefined;
    const staging = new Staging(this.connection, this.names, this.graceMs);
    const renew = (): Promise<unknown> =>
      this.runOnVersion(scripts.keepAlive, staging.id, staging.chunkCount, NO_READER);
    const pin = new Pin(renew, this.graceMs);
    let staged: Staged | undefined;
    let isRedisReachable = true;
    try {
      let chunks: Chunks;
      if (parts) chunks = await staging.writeToStore(parts, source, pin, version);
      else if (place === 'plain') chunks = await staging.writePlain(source, pin, version);
      else chunks = await staging.writeChunks(source, pin, version);
      staged = { chunks, place, isCommitted: false };
      return await use(staged);
    } catch (error) {
      isRedisReachable = !isConnectionFailure(error);
      throw error;
    } finally {
      pin.drop();
      const tidying = this.tidyUpAfter(staging, staged).catch(() => undefined);
      if (isRedisReachable) await tidying;
    }
  }

  /** Makes staged data the value, and frees the old one. False if the key has changed since `state` was read. */
  async commit(state: StringState, staged: Staged, ttl: number | 'KEEP' | undefined): Promise<boolean> {
    const isPlain = staged.place === 'plain';
    if (!isPlain) await this.listAsNew(ttl === 'KEEP' ? state.deadline : this.deadlineAfter(ttl));
    const outcome = isPlain ? 'PLAIN' : pointerTo(staged.chunks);
    staged.isCommitted = await this.runCommit(state, outcome, this.chunkKeys(staged.chunks), ttl);
    if (staged.isCommitted) await this.afterReplacing(state);
    return staged.isCommitted;
  }

  /** Deletes the key and its chunks. False if the key has changed since `state` was read. */
  async delete(state: StringState): Promise<boolean> {
    if (!(await this.runCommit(state, 'NOTHING'))) return false;
    if (state.chunks) await listerOf(this.connection).noteGone(this.subject);
    await this.afterReplacing(state);
    return true;
  }

  /** Frees the chunks that an expiry, or a raw DEL or SET, has left behind. Resolves to whether it did. */
  async sweep(state: StringState): Promise<boolean> {
    if (state.form === 'chunked' || !state.chunks) return false;
    if (!(await this.runCommit(state, 'SWEEP'))) return false;
    await this.afterReplacing(state);
    return true;
  }

  /** Makes wrappers write a plain string, for up to `graceMs`. */
  async startMerging(): Promise<void> {
    await this.connection.call('SET', this.mergingFlag, '', 'PX', this.graceMs);
  }

  async stopMerging(): Promise<void> {
    await this.connection.call('DEL', this.mergingFlag);
  }

  /** Makes a plain string the single chunk of a version, without copying it. It does nothing to any other key. */
  async adopt(): Promise<void> {
    const id = freshId();
    const deadline = deadlineIn(await this.connection.call('PEXPIRETIME', this.key));
    await this.listAsNew(deadline);
    // The script fills in the size.
    const chunks = { format: IN_REDIS_FORMAT, id, version: id, size: 'SIZE', chunkBytes: 'SIZE', count: 1 };
    await this.run(scripts.adopt, [chunkKey(this.names, id, 0)], [pointerTo(chunks)]);
  }

  /** See the `commit` script for the outcomes. False if the key has changed since the state was read. */
  private async runCommit(
    { chunks, expected }: StringState,
    outcome: Arg,
    newKeys: Bytes[] = [],
    ttl?: number | 'KEEP',
  ): Promise<boolean> {
    const { connection, names } = this;
    const oldKeys = chunks ? this.chunkKeys(chunks) : [];
    const keys = [this.key, this.registry, this.pinKey(chunks?.id ?? 'none'), ...oldKeys, ...newKeys];
    const args: Arg[] = [...expected, oldKeys.length, ttl ?? '', outcome];
    const reply = await exactlyOnce(connection, names, names.slot, 'until answered', (run) =>
      run<number>(scripts.commit, keys, args),
    );
    if (reply < 0) throw newChunksGone(this.key);
    return reply > 0;
  }

  /**
   * Sweeps the store for the parts of the version that a commit has removed. The commit has been applied, so a failure
   * here is left to a later sweep.
   */
  private async afterReplacing({ chunks }: StringState): Promise<void> {
    if (chunks) await this.sweepPartsOf(chunks).catch(() => undefined);
  }

  /**
   * Removes the chunks of a staging that was not committed, and has its parts in a store looked at. The chunks would
   * expire by themselves, but until then they could keep the server full.
   */
  private async tidyUpAfter(
    { id, chunkCount, partCount }: Staging,
    staged: Staged | undefined,
  ): Promise<void> {
    if (!staged?.isCommitted) await this.runOnVersion(scripts.release, id, chunkCount, NO_READER);
    await this.sweepPartsOf({ id, parts: partCount });
  }

  /** Has a sweep look at a version's parts in the store, after it has been stored, replaced or given up. */
  private async sweepPartsOf({ id, parts = 0 }: Pick<Chunks, 'id' | 'parts'>): Promise<void> {
    if (parts === 0 || !this.parts) return;
    await this.parts.lookAtSoon(id, parts);
    await this.sweepUnasked([this.parts.ownPartList]);
  }

  /** How long a version has left, as PTTL would say it. */
  private async timeLeftOf(id: string): Promise<number> {
    await this.sweep(await this.readState());
    const ofChunk = Number(await this.connection.call('PTTL', chunkKey(this.names, id, 0)));
    if (ofChunk !== NO_TTL) return ofChunk;
    // It is the present version, which lasts as long as its key. If that has just ended, the next sweep is due at once.
    const ofKey = Number(await this.connection.call('PTTL', this.key));
    return ofKey === GONE ? 0 : ofKey;
  }

  private deadlineAfter(ttlMs: number | undefined): number | null {
    return ttlMs === undefined ? null : collectorOf(this.connection).now + ttlMs;
  }

  private listAsNew(deadline: number | null): Promise<void> {
    return collectorOf(this.connection).listNew(this.subject, deadline);
  }

  private requireParts(): StoredParts {
    if (this.parts) return this.parts;
    throw invalidArgument(`${this.label} keeps its bytes in a store. Pass that \`store\`.`);
  }

  private get mergingFlag(): Bytes {
    return this.names.companion('merging');
  }

  private pinKey(id: string): Bytes {
    return this.names.companion(`pin.${id}`);
  }

  /** Runs `keepAlive` or `release` on a version that has `count` chunks. */
  private runOnVersion(script: Script, id: string, count: number, reader: string): Promise<unknown> {
    const keys = [this.key, this.pinKey(id), ...this.chunkKeys({ id, count })];
    return this.connection.run(script, this.names.slot, keys, [id as Bytes, reader as Bytes, this.graceMs]);
  }

  /** Runs a script whose keys are the user's key, the registry and these. */
  private run<Reply>(script: Script, keys: Bytes[], args: Arg[]): Promise<Reply> {
    return this.connection.run(script, this.names.slot, [this.key, this.registry, ...keys], args);
  }
}
