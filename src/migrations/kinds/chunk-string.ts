import { onlyKnownOptions, wholeNumber } from '../../arguments';
import { KeyshardError } from '../../errors';
import { evictingNode, evicts, mayEvict } from '../../layout/eviction';
import { wrongType } from '../../layout/kinds';
import { KeyNames } from '../../layout/names';
import { refuseUnfitServer } from '../../layout/server-fitness';
import { StoredKey } from '../../layout/stored-key';
import { checkMemory, memoryShortage } from '../../move/plan/preflight';
import type { Watched } from '../../move/rehearsal/direct-calls';
import { Barrier } from '../../protocol/barrier';
import { deadlineIn } from '../../protocol/collector/entries';
import { listIfUnknown } from '../../protocol/collector/whole-index';
import { formatBytes, plural } from '../../quantities';
import { type Bytes, toBytes, toName } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { fanOutOver } from '../../redis/fan-out';
import { escapeGlob } from '../../redis/keyspace';
import { infoOfPrimaries, owns, type PrimaryInfo } from '../../redis/nodes';
import { type NewForm, Rollout } from '../../structures/rollout';
import { CHUNK_BYTES, placeOf, type ValuePlace } from '../../structures/string/chunks';
import { needsChunking, toChunked, toPlace, toPlain } from '../../structures/string/conversion';
import { rolloutOfKey, siblingsName } from '../../structures/string/siblings';
import { checkStore, isIndexSuffix, type Sweep, type ValueStore } from '../../structures/string/stored-parts';
import { CHUNKED_STRING, StoredString } from '../../structures/string/stored-string';
import type { Maintenance } from '../maintenance';
import {
  addListed,
  type Effects,
  type EffectsWith,
  MIGRATION,
  type Migration,
  type MigrationContext,
  noEffects,
  skip,
} from '../migration';
import {
  checkSelection,
  companionsMatching,
  matcherOf,
  selected,
  type Selection,
  SELECTION_OPTIONS,
  startOfSelection,
} from '../selection';
import { collectFor } from '../upkeep';

export type ChunkStringOptions = Selection & {
  /** Leave strings with fewer bytes than this as they are. Default: with `match`, one chunk; with `key`, 0. */
  minSize?: number;
  /** The data may be lost: run even on a server that evicts keys. */
  cache?: boolean;
  /** Move the bytes there, as for ChunkedString. */
  store?: ValueStore;
};

/** A conversion reads and writes one chunk at a time. */
const ONE_CHUNK = { elements: 1, bytes: CHUNK_BYTES };

/** The primary that holds a string and all its chunks. */
async function nodesOf(key: StoredKey): Promise<PrimaryInfo[]> {
  return (await infoOfPrimaries(key.connection, 'MEMORY')).filter((node) => owns(node, key.names.slot));
}

class ChunkString implements Migration {
  readonly [MIGRATION] = true;
  readonly kind = 'chunkString';
  readonly summary: string;
  readonly isFinalAfterCleanup = false;
  readonly needsMemory: boolean;
  readonly keepsNoCopy: boolean;

  /** Without the store, whose settings are no part of what the migration means. */
  readonly options: ChunkStringOptions;
  private readonly store: ValueStore | undefined;
  private readonly minSize: number;

  constructor(options: ChunkStringOptions) {
    onlyKnownOptions(this.kind, options, [...SELECTION_OPTIONS, 'minSize', 'cache', 'store']);
    const { store, ...rest } = options;
    checkStore(store);
    [this.options, this.store] = [rest, store];
    this.summary = `${checkSelection(options)} into ${store ? 'a store' : 'chunks'}`;
    // A move into a store frees memory, so a full cache may make one.
    this.needsMemory = !(options.cache && store);
    this.keepsNoCopy = !store;
    this.minSize = wholeNumber(
      'minSize',
      options.minSize ?? (options.match === undefined ? 0 : CHUNK_BYTES),
      0,
    );
  }

  watched(connection: Connection): Watched {
    return { ...matcherOf(connection, this.options), types: ['string'], staysNative: false };
  }

  async plan(context: MigrationContext): Promise<Effects> {
    const effects = await this.forEachPlain(context, () => Promise.resolve());
    await context.beforeFence();
    return effects;
  }

  async maintain(context: MigrationContext, maintenance: Maintenance): Promise<void> {
    if (!maintenance.isApplied) return;
    const change = async (stored: StoredString): Promise<void> => {
      if (maintenance.isSuperseded(stored.key, 'string')) return;
      await context.beforeFence();
      await this.convert(context, stored);
      maintenance.report(stored.key, 'moved', this.store ? 'into the store' : 'into chunks');
    };
    await this.forEachPlain(context, change, undefined, false);
    await this.listAndCollect(context);
    const swept = await this.sweepStore(context);
    if (swept > 0) maintenance.report(null, 'freed', `${plural(swept, 'part')} in the store`);
  }

  async up(context: MigrationContext): Promise<Effects> {
    await context.beforeFence();
    return this.forEachPlain(context, (stored) => this.convert(context, stored), 'new');
  }

  async down(context: MigrationContext): Promise<Effects> {
    const effects = noEffects();
    const earlier = context.earlier
      .filter((other) => other instanceof ChunkString)
      .map((other) => ({ other, matches: other.watched(context.connection).matches }));
    const chunkersOf = (name: Bytes): ChunkString[] =>
      earlier.flatMap(({ other, matches }) => (matches(name) ? [other] : []));
    const staysChunked = (name: Bytes): boolean => chunkersOf(name).length > 0;
    const { key, match } = this.options;
    if (!staysChunked(context.connection.fullKey(key ?? match))) {
      const settle = await this.settling(context, 'string');
      for await (const names of selected(context, this.options, false)) {
        await fanOutOver(
          names.filter((name) => !staysChunked(name)),
          settle,
        );
      }
      await Rollout.untilHeard();
    }
    for await (const names of selected(context, this.options, false)) {
      for (const stored of names.map((name) => this.stringAt(context, name))) {
        const { form, size } = await stored.readState();
        const claims = chunkersOf(stored.key).filter(({ minSize }) => size >= minSize);
        if (form !== 'chunked' || claims.some(({ store }) => store || !this.store)) continue;
        const storedKey = new StoredKey(context.connection, stored.key);
        for (const node of await nodesOf(storedKey)) {
          if (evicts(node, true)) checkMemory(storedKey, node, size, ONE_CHUNK);
        }
        await this.convert(context, stored, claims.length > 0 ? 'chunks' : 'plain');
        effects.changed++;
      }
    }
    return effects;
  }

  /** No old copy is kept, but old versions stay in a store for a while. */
  async cleanup(context: MigrationContext): Promise<Effects> {
    const { connection } = context;
    const barrier = new Barrier(
      new StoredKey(connection, connection.fullKey(this.options.key ?? this.options.match)),
    );
    const changed = await this.sweepStore(context, { barrier }).finally(() => barrier.close());
    return { ...noEffects(), changed };
  }

  /** A pattern's keys may have several templates, and one that has expired is found only by its index. */
  /** The collector's look takes an earlier release's TTL off the chunks, and frees those of a key that is gone. */
  private async listAndCollect(context: MigrationContext): Promise<void> {
    const { connection } = context;
    const glob =
      this.options.match === undefined ? escapeGlob(toBytes(this.options.key)) : toBytes(this.options.match);
    for await (const companions of companionsMatching(context, glob)) {
      const chunked = companions.filter(({ suffix }) => suffix === 'chunks');
      await fanOutOver(chunked, async ({ key }) => {
        const deadline = deadlineIn(await connection.call('PEXPIRETIME', key));
        await listIfUnknown(connection, { kind: CHUNKED_STRING, key }, deadline);
      });
    }
    await collectFor(context, startOfSelection(this.options));
  }

  private async sweepStore(context: MigrationContext, terms?: Partial<Sweep>): Promise<number> {
    if (!this.store) return 0;
    const { key, match } = this.options;
    const stored = this.stringAt(context, context.connection.fullKey(key ?? match));
    const { matches } = matcherOf(context.connection, this.options);
    const sweep = (buckets: Bytes[]): Promise<number> =>
      stored.sweepStore(buckets, { ...terms, includes: matches });
    if (match === undefined) return sweep([stored.parts!.ownBucket]);
    let removed = 0;
    for await (const page of companionsMatching(
      context,
      `${/^[a-zA-Z]*/.exec(toBytes(match))![0]}*` as Bytes,
    )) {
      const indexes = page.filter(({ suffix }) => isIndexSuffix(suffix));
      removed += await sweep(indexes.map(({ key, suffix }) => new KeyNames(key).companion(suffix)));
    }
    return removed;
  }

  private stringAt({ connection }: MigrationContext, name: Bytes): StoredString {
    return new StoredString(connection, name, undefined, this.store);
  }

  private async convert(
    context: MigrationContext,
    stored: StoredString,
    place: ValuePlace = this.store ? 'store' : 'chunks',
  ): Promise<void> {
    const { pacer, checkpoint } = context;
    const pace = async (bytes: number): Promise<void> => {
      await pacer.turn(1, checkpoint);
      // Pieces go one by one, so each has been written before the next asks for room.
      if (place !== 'store') {
        await pacer.withRoom({ elements: 1, bytes }, checkpoint, () => Promise.resolve());
      }
    };
    if (place === 'chunks' && !this.store) return toChunked(stored, pace);
    if (await (place === 'plain' ? toPlain(stored, pace) : toPlace(stored, place, pace))) return;
    throw new KeyshardError(
      'MOVE_STOPPED',
      `${stored.label} is replaced faster than it can be copied. Pause its writers, then run this again.`,
    );
  }

  /** Says which form new values get: of the named key, or of the pattern and each key that is then passed in. */
  private async settling(
    { connection }: MigrationContext,
    form: NewForm,
  ): Promise<(key: Bytes) => Promise<void>> {
    const { key, match } = this.options;
    const [settled, { matches }] = [new Set<Bytes>(), matcherOf(connection, this.options)];
    const settle = async (name: Bytes): Promise<void> => {
      const subject = match === undefined ? name : siblingsName(connection, name);
      // A template may have keys that the pattern leaves out, and that old code still reads.
      if (settled.has(subject) || (form === 'new' && !matches(subject))) return;
      settled.add(subject);
      await rolloutOfKey(connection, subject).settle(form);
    };
    await settle(connection.fullKey(key ?? match));
    return settle;
  }

  private async forEachPlain(
    context: MigrationContext,
    change: (stored: StoredString) => Promise<void>,
    form?: NewForm,
    mindsNearKeys = true,
  ): Promise<Effects> {
    let settle: ((key: Bytes) => Promise<void>) | undefined;
    const [{ match }, { minSize }] = [this.options, this];
    const effects: EffectsWith<'others'> = { ...noEffects(), others: [] };
    for await (const names of selected(context, this.options, mindsNearKeys)) {
      const strings = names.map((name) => this.stringAt(context, name));
      for (const [at, state] of (await fanOutOver(strings, (stored) => stored.readState())).entries()) {
        const [stored, key] = [strings[at]!, toName(names[at]!)];
        const isDue = this.store
          ? state.form === 'plain' || (state.form === 'chunked' && placeOf(state.chunks!) !== 'store')
          : needsChunking(state);
        const isWanted = isDue && state.size >= minSize;
        if (match === undefined && state.otherKind) throw wrongType(stored.key, state.otherKind, 'string');
        if (isWanted) await refuseUnfitServer(context.connection, { label: stored.label });
        if (isWanted && !this.store) await this.checkServer(context, stored, state.size);
        if (form && !state.otherKind) await (settle ??= await this.settling(context, form))(stored.key);
        if (match === undefined && state.form === 'none') {
          skip(effects, { key, reason: 'it does not exist; a wrapper will create it chunked' });
        }
        if (!isWanted) continue;

        await change(stored);
        effects.changed++;
        context.onKeyChanged(stored.key);
        const chunks = plural(Math.max(1, Math.ceil(state.size / CHUNK_BYTES)), 'chunk');
        addListed(effects.others, {
          key,
          summary: `${formatBytes(state.size)} into ${this.store ? 'the store, which every wrapper then needs' : `${chunks} on its own node; ${formatBytes(2 * state.size)} during the migration`}. Direct calls will get WRONGTYPE.`,
        });
      }
    }
    if (form && !settle) await this.settling(context, form);
    return effects;
  }

  private async checkServer(
    { connection }: MigrationContext,
    stored: StoredString,
    size: number,
  ): Promise<void> {
    const key = new StoredKey(connection, stored.key);
    const nodes = await nodesOf(key);
    // Chunks have a TTL while they are written, so a volatile policy counts too.
    const evicting = evictingNode(nodes, true);
    if (evicting && !this.options.cache) {
      throw mayEvict(evicting, stored.label, '`cache: true`', memoryShortage(evicting, size, ONE_CHUNK));
    }
    for (const node of nodes) checkMemory(key, node, size, ONE_CHUNK);
  }
}

/** Turns live strings into the chunks that ChunkedString uses. `down` makes them plain strings again. */
export function chunkString(options: ChunkStringOptions): Migration {
  return new ChunkString(options);
}
