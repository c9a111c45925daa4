import { onlyKnownOptions, wholeNumber } from '../../arguments';
import { KeyshardError } from '../../errors';
import { contentOf, type StringContent } from '../../inspect/string-content';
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
import {
  checkStore,
  isPartListSuffix,
  type Sweep,
  type ValueStore,
} from '../../structures/string/stored-parts';
import { CHUNKED_STRING, StoredString, type StringState } from '../../structures/string/stored-string';
import { addListed, type Effects, type EffectsWith, noEffects, skip } from '../effects';
import type { Maintenance } from '../maintenance';
import { MIGRATION, type Migration, type MigrationContext } from '../migration';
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
  /** A store outside Redis to move the bytes to, as for ChunkedString. */
  store?: ValueStore;
};

/** A conversion reads and writes one chunk at a time. */
const ONE_CHUNK = { elements: 1, bytes: CHUNK_BYTES };

const WARNINGS: Partial<Record<StringContent, string>> = {
  'maybe a bitmap': ' If it is a bitmap, leave it: no wrapper has the bit commands.',
  'maybe a log': ' If it gets APPEND or SETRANGE, leave it: no wrapper has those.',
};

/** The primary that holds a string and all its chunks. */
async function nodesOf(key: StoredKey): Promise<PrimaryInfo[]> {
  return (await infoOfPrimaries(key.connection, 'MEMORY')).filter((node) => owns(node, key.names.slot));
}

/**
 * Records in Redis whether wrappers are to create new strings plain or chunked. The choice is stored for one key, or
 * for a template of names such as page:*.
 */
class FormSetter {
  private readonly settled = new Set<Bytes>();
  private readonly matches: (key: Bytes) => boolean;

  constructor(
    private readonly connection: Connection,
    private readonly selection: Selection,
    private readonly form: NewForm,
  ) {
    this.matches = matcherOf(connection, selection).matches;
  }

  /** Sets the form for the named key, or for the pattern's own template. */
  forSelection(): Promise<void> {
    return this.settle(fullNameOf(this.connection, this.selection));
  }

  /** As `forSelection`, and also for the template of one of the selected keys. */
  async forKey(name: Bytes): Promise<void> {
    await this.forSelection();
    await this.settle(name);
  }

  private async settle(name: Bytes): Promise<void> {
    const subject = this.selection.match === undefined ? name : siblingsName(this.connection, name);
    if (this.settled.has(subject)) return;
    // A template is switched to chunks only if the pattern covers it. Otherwise it may have keys that the pattern
    // leaves out, and that code without keyshard still reads.
    if (this.form === 'new' && !this.matches(subject)) return;
    this.settled.add(subject);
    await rolloutOfKey(this.connection, subject).settle(this.form);
  }
}

/** The key or the pattern, with the client's keyPrefix. */
function fullNameOf(connection: Connection, { key, match }: Selection): Bytes {
  return connection.fullKey(key ?? match);
}

class ChunkString implements Migration {
  readonly [MIGRATION] = true;
  readonly kind = 'chunkString';
  readonly summary: string;
  readonly isFinalAfterCleanup = false;
  readonly needsMemory: boolean;
  readonly keepsNoCopy: boolean;

  /**
   * The options without `store`. They go into the file's checksum, and a change to a store's settings does not change
   * what the migration means.
   */
  readonly options: ChunkStringOptions;
  private readonly store: ValueStore | undefined;
  private readonly minSize: number;

  constructor(options: ChunkStringOptions) {
    onlyKnownOptions(this.kind, options, [...SELECTION_OPTIONS, 'minSize', 'cache', 'store']);
    const { store, ...rest } = options;
    checkStore(store);
    this.options = rest;
    this.store = store;
    this.summary = `${checkSelection(options)} into ${store ? 'a store' : 'chunks'}`;
    // A move into a store frees memory, so a full cache may make one.
    this.needsMemory = !(options.cache && store);
    this.keepsNoCopy = !store;
    const defaultMinSize = options.match === undefined ? 0 : CHUNK_BYTES;
    this.minSize = wholeNumber('minSize', options.minSize ?? defaultMinSize, 0);
  }

  watched(connection: Connection): Watched {
    return { ...matcherOf(connection, this.options), types: ['string'], staysNative: false };
  }

  async plan(context: MigrationContext): Promise<Effects> {
    const effects = await this.forEachDue(context, () => Promise.resolve());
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
    await this.forEachDue(context, change, { refusesNearKeys: false });
    await this.listAndCollect(context);
    const swept = await this.sweepStore(context);
    if (swept > 0) maintenance.report(null, 'freed', `${plural(swept, 'part')} in the store`);
  }

  async up(context: MigrationContext): Promise<Effects> {
    await context.beforeFence();
    const forms = new FormSetter(context.connection, this.options, 'new');
    const effects = await this.forEachDue(context, (stored) => this.convert(context, stored), { forms });
    // Even if there is no such string yet, the first is to be created chunked.
    await forms.forSelection();
    return effects;
  }

  /**
   * Makes the selected strings plain again. A string that an earlier chunkString migration also selects goes back only
   * to the form which that migration gave it.
   */
  async down(context: MigrationContext): Promise<Effects> {
    const earlier = context.earlier
      .filter((other) => other instanceof ChunkString)
      .map((other) => ({ other, matches: other.watched(context.connection).matches }));
    const earlierFor = (name: Bytes): ChunkString[] =>
      earlier.filter(({ matches }) => matches(name)).map(({ other }) => other);
    await this.returnToPlainForm(context, (name) => earlierFor(name).length > 0);

    const effects = noEffects();
    for await (const names of selected(context, this.options, { refusesNearKeys: false })) {
      for (const name of names) {
        const hasChanged = await this.convertBack(context, name, earlierFor(name));
        if (hasChanged) effects.changed++;
      }
    }
    return effects;
  }

  /** Removes old versions from the store, where they stay for a while. In Redis a conversion keeps no old copy. */
  async cleanup(context: MigrationContext): Promise<Effects> {
    const { connection } = context;
    const barrier = new Barrier(new StoredKey(connection, fullNameOf(connection, this.options)));
    const changed = await this.sweepStore(context, { barrier }).finally(() => barrier.close());
    return { ...noEffects(), changed };
  }

  /** Makes wrappers create plain strings again, and waits until no client can still be going by the earlier choice. */
  private async returnToPlainForm(
    context: MigrationContext,
    staysChunked: (name: Bytes) => boolean,
  ): Promise<void> {
    if (staysChunked(fullNameOf(context.connection, this.options))) return;
    const forms = new FormSetter(context.connection, this.options, 'string');
    await forms.forSelection();
    for await (const names of selected(context, this.options, { refusesNearKeys: false })) {
      const turningPlain = names.filter((name) => !staysChunked(name));
      await fanOutOver(turningPlain, (name) => forms.forKey(name));
    }
    await Rollout.untilHeard();
  }

  /**
   * Undoes the conversion of one string, and resolves to whether that changed it. `earlier` are the earlier applied
   * migrations that also select this string.
   */
  private async convertBack(
    context: MigrationContext,
    name: Bytes,
    earlier: ChunkString[],
  ): Promise<boolean> {
    const stored = this.stringAt(context, name);
    const { form, size } = await stored.readState();
    if (form !== 'chunked') return false;
    const stillApplying = earlier.filter(({ minSize }) => size >= minSize);
    // If an earlier migration still applies, the string stays chunked. The only thing to undo then is a move from
    // chunks into a store.
    const movedIntoStore = this.store !== undefined && stillApplying.every(({ store }) => !store);
    if (stillApplying.length > 0 && !movedIntoStore) return false;

    const key = new StoredKey(context.connection, name);
    for (const node of await nodesOf(key)) {
      if (evicts(node, true)) checkMemory(key, node, size, ONE_CHUNK);
    }
    await this.convert(context, stored, stillApplying.length > 0 ? 'chunks' : 'plain');
    return true;
  }

  /**
   * Puts each selected string that has chunks in the collector's index, and runs the collector. That takes an earlier
   * release's TTL off the chunks, and frees those of a key that is gone.
   */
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

  /**
   * Removes from the store the parts that no longer belong to the value of a selected key, and resolves to their
   * number.
   */
  private async sweepStore(context: MigrationContext, terms?: Partial<Sweep>): Promise<number> {
    if (!this.store) return 0;
    const { match } = this.options;
    const stored = this.stringAt(context, fullNameOf(context.connection, this.options));
    const { matches } = matcherOf(context.connection, this.options);
    const sweep = (buckets: Bytes[]): Promise<number> =>
      stored.sweepStore(buckets, { ...terms, includes: matches });
    if (match === undefined) return sweep([stored.parts!.ownPartList]);
    // The parts in a store are listed by template. A pattern's keys may have several templates, and an expired key can
    // be found only in its template's list. So this sweeps every list whose name starts with the same letters as the
    // pattern.
    const [leadingLetters] = /^[a-zA-Z]*/.exec(toBytes(match))!;
    let removed = 0;
    for await (const page of companionsMatching(context, `${leadingLetters}*` as Bytes)) {
      const partLists = page.filter(({ suffix }) => isPartListSuffix(suffix));
      removed += await sweep(partLists.map(({ key, suffix }) => new KeyNames(key).companion(suffix)));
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
      await pacer.untilDue(1, checkpoint);
      // Pieces go one by one, so each has been written before the next asks for room.
      if (place !== 'store') await pacer.untilItFits({ elements: 1, bytes }, checkpoint);
    };
    if (place === 'chunks' && !this.store) {
      await toChunked(stored, pace);
      return;
    }
    const isConverted = place === 'plain' ? await toPlain(stored, pace) : await toPlace(stored, place, pace);
    if (isConverted) return;
    throw new KeyshardError(
      'MOVE_STOPPED',
      `${stored.label} is replaced faster than it can be copied. Pause its writers, then run this again.`,
    );
  }

  /** Whether a string is big enough, and not yet where this migration puts it. */
  private isDue(state: StringState): boolean {
    if (state.size < this.minSize) return false;
    if (!this.store) return needsChunking(state);
    return state.form === 'plain' || (state.form === 'chunked' && placeOf(state.chunks!) !== 'store');
  }

  private summaryOf(size: number): string {
    const chunks = plural(Math.max(1, Math.ceil(size / CHUNK_BYTES)), 'chunk');
    const place = this.store
      ? 'the store, which every wrapper then needs'
      : `${chunks} on its own node; ${formatBytes(2 * size)} during the migration`;
    return `${formatBytes(size)} into ${place}. Direct calls will get WRONGTYPE.`;
  }

  /**
   * Checks each selected string, and calls `change` for those that need converting. With `forms`, it also sets the form
   * of new values for each string that passes the checks.
   */
  private async forEachDue(
    context: MigrationContext,
    change: (stored: StoredString) => Promise<void>,
    { forms, refusesNearKeys }: { forms?: FormSetter; refusesNearKeys?: boolean } = {},
  ): Promise<Effects> {
    const isNamed = this.options.match === undefined;
    const effects: EffectsWith<'others'> = { ...noEffects(), others: [] };
    const visit = async (stored: StoredString, state: StringState): Promise<void> => {
      const key = toName(stored.key);
      if (isNamed && state.otherKind) throw wrongType(stored.key, state.otherKind, 'string');
      const isDue = this.isDue(state);
      const content =
        isDue && state.form === 'plain'
          ? await contentOf(context.connection, stored.key, state.size)
          : undefined;
      if (content === 'HyperLogLog') {
        skip(effects, { key, reason: 'it is a HyperLogLog, whose commands take no chunked string' });
        return;
      }
      if (isDue) await this.checkServer(context, stored, state.size);
      if (forms && !state.otherKind) await forms.forKey(stored.key);
      if (isNamed && state.form === 'none') {
        skip(effects, { key, reason: 'it does not exist; a wrapper will create it chunked' });
      }
      if (!isDue) return;

      await change(stored);
      effects.changed++;
      context.onKeyChanged(stored.key);
      const warning = (content && WARNINGS[content]) ?? '';
      addListed(effects.others, { key, summary: this.summaryOf(state.size) + warning });
    };
    for await (const names of selected(context, this.options, { refusesNearKeys })) {
      const strings = names.map((name) => this.stringAt(context, name));
      const states = await fanOutOver(strings, (stored) => stored.readState());
      for (const [at, stored] of strings.entries()) await visit(stored, states[at]!);
    }
    return effects;
  }

  private async checkServer(
    { connection }: MigrationContext,
    stored: StoredString,
    size: number,
  ): Promise<void> {
    await refuseUnfitServer(connection, { label: stored.label });
    // A move into a store takes no memory in Redis.
    if (this.store) return;
    const key = new StoredKey(connection, stored.key);
    const nodes = await nodesOf(key);
    // Chunks have a TTL while they are being written, so even a volatile-* policy could evict them.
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
