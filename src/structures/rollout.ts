import { setTimeout as sleep } from 'node:timers/promises';
import { LRUCache } from 'lru-cache';
import { KIND_OF } from '../layout/kinds';
import { KeyNames, parseCompanion } from '../layout/names';
import type { Bytes } from '../redis/bytes';
import { perDatabase } from '../redis/client-state';
import type { Connection } from '../redis/connection';
import { unlessBlocked } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { KeyspaceWalk } from '../redis/keyspace';
import { primaries } from '../redis/nodes';
import { defineScript } from '../redis/script';
import { slotOf } from '../redis/slots';

export type OldForm = 'string' | 'hash';
export type NewForm = OldForm | 'new';
/** 'unseen' is a look that found nothing. It means 'new' until somebody meets an old form. */
type Verdict = NewForm | 'unseen';

/** Keys that one piece of code writes, and that therefore all need the same form. */
export interface Siblings {
  /** The verdict is stored beside this name. */
  readonly name: Bytes;
  readonly structure: 'split object' | 'chunked string';
  /** Undefined for a key that has no siblings. */
  readonly search?: { readonly glob: Bytes; includes(key: Bytes): boolean };
}

const PAGES_PER_NODE = 20;
const ENOUGH_KEYS = 25;
/** Only a migration's verdict is for good. Others are renewed while old data is in use. */
const VERDICT_MS = 7 * 24 * 3_600_000;
const REPORT_EVERY_MS = 600_000;
/** How long a client goes on creating the new form without asking. */
const TRUSTED_MS = 500;

/** KEYS: a key.  ARGV: the structure.  Reply: its form, or nil for other data; then an object's old form. */
const formOf = defineScript(
  'reads',
  KIND_OF,
  `local kind, isObject = kindOf(KEYS[1]), ARGV[1] == 'split object'
if kind == ARGV[1] then return { 'new', isObject and redis.call('LINDEX', KEYS[1], 1) } end
local start = kind == 'string' and redis.call('GETRANGE', KEYS[1], 0, 63)
if start and not isObject then return not string.match(start, '^%-?%d+$') and { kind } end
return isObject and (kind == 'hash' or start and string.match(start, '^%s*{')) and { kind }`,
);

/** KEYS: the verdict.  ARGV: a verdict, its TTL.  Reply: the one that stands. */
const propose = defineScript(
  'frees',
  `local stored = redis.call('GET', KEYS[1])
if stored and stored ~= 'unseen' and (stored ~= ARGV[1] or redis.call('PTTL', KEYS[1]) < 0) then return stored end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return ARGV[1]`,
);

const memoryOf = perDatabase(() => ({
  createsNew: new LRUCache<Bytes, true>({ max: 1000, ttl: TRUSTED_MS }),
  reported: new LRUCache<Bytes, Promise<unknown>>({ max: 10_000, ttl: REPORT_EVERY_MS }),
  looks: new Map<Bytes, Promise<Verdict>>(),
}));

function commonest<Form>(forms: Form[]): Form | undefined {
  const count = (form: Form): number => forms.filter((other) => other === form).length;
  return [...new Set(forms)].sort((a, b) => count(b) - count(a))[0];
}

/** Keeps new data readable to old code: it gets its siblings' old form, until their migration has run. */
export class Rollout {
  private readonly key: Bytes;

  constructor(
    private readonly connection: Connection,
    private readonly siblings: Siblings,
  ) {
    this.key = new KeyNames(siblings.name).companion('form');
  }

  get isKnownToBeOver(): boolean {
    return memoryOf(this.connection).createsNew.has(this.key);
  }

  async formToCreate(): Promise<NewForm> {
    if (this.isKnownToBeOver) return 'new';
    const verdict = (await this.stored()) ?? (await this.look([]));
    if (verdict === 'string' || verdict === 'hash') return verdict;
    memoryOf(this.connection).createsNew.set(this.key, true);
    return 'new';
  }

  /** A look is bounded and may miss them, so wrappers report the old forms that they meet. This never fails. */
  met(form: OldForm): Promise<unknown> {
    const { createsNew, reported } = memoryOf(this.connection);
    const report = async (): Promise<void> => {
      await ((await this.stored()) ? this.propose(form) : this.look([form]));
      createsNew.delete(this.key);
    };
    if (!reported.has(this.key)) {
      reported.set(
        this.key,
        report().catch(() => undefined),
      );
    }
    return reported.get(this.key)!;
  }

  async stored(): Promise<Verdict | undefined> {
    return (await unlessBlocked(this.connection.call<Verdict | null>('GET', this.key))) ?? undefined;
  }

  /** For a migration. */
  async settle(form: NewForm): Promise<void> {
    await this.connection.call('SET', this.key, form as Bytes);
  }

  /** For `down`, which must not start until no client creates the new form. */
  static untilHeard(): Promise<void> {
    return sleep(TRUSTED_MS);
  }

  /** The old form that most of the siblings have, or had before they were converted. */
  async usualOldForm(): Promise<OldForm | undefined> {
    return commonest((await this.sample()).flat().filter((form) => form === 'string' || form === 'hash'));
  }

  /** The majority decides: a stray key under a prefix that was migrated long ago must not turn it back. */
  private look(met: OldForm[]): Promise<Verdict> {
    const { looks } = memoryOf(this.connection);
    const decide = async (): Promise<Verdict> => {
      const verdict = commonest([...met, ...(await this.sample()).map(([form]) => form)]);
      return verdict || this.siblings.search ? this.propose(verdict ?? 'unseen') : 'unseen';
    };
    const name = `${met.join()} ${this.key}` as Bytes;
    if (!looks.has(name)) {
      looks.set(
        name,
        decide().finally(() => looks.delete(name)),
      );
    }
    return looks.get(name)!;
  }

  private async propose(verdict: Verdict): Promise<Verdict> {
    const args = [verdict as Bytes, VERDICT_MS];
    return (
      (await unlessBlocked(this.connection.run<Verdict>(propose, slotOf(this.key), [this.key], args))) ??
      verdict
    );
  }

  private async sample(): Promise<[form: NewForm, formBefore?: string][]> {
    const { connection } = this;
    const { search, structure } = this.siblings;
    if (!search) return [];
    const walk = new KeyspaceWalk(connection, { match: search.glob });
    const found = await fanOutOver(await primaries(connection), async (node) => {
      const [pages, keys] = [walk.pagesOf(node), [] as Bytes[]];
      for (let count = 0; count < PAGES_PER_NODE && keys.length < ENOUGH_KEYS; count++) {
        const page = await unlessBlocked(pages.next());
        if (!page || page.done) break;
        keys.push(...page.value.filter((key) => search.includes(key) && !parseCompanion(key)));
      }
      return keys.slice(0, ENOUGH_KEYS);
    });
    const forms = await fanOutOver(found.flat(), (key) =>
      unlessBlocked(
        connection.run<[NewForm, string?] | null>(formOf, slotOf(key), [key], [structure as Bytes]),
      ),
    );
    return forms.filter((form) => form !== null && form !== undefined);
  }
}
