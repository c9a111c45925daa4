import { kindOf } from '../../layout/kinds';
import type { Bytes } from '../../redis/bytes';
import { canReach, type SortPattern, sortPatternsIn } from '../../redis/command-options';
import type { Connection } from '../../redis/connection';
import { isReplyError } from '../../redis/failures';
import { fanOutOver } from '../../redis/fan-out';

const MAX_SORTS = 200;
const ELEMENTS_SAMPLED = 200;
const SAMPLE = ['BY', 'NOSORT', 'LIMIT', 0, ELEMENTS_SAMPLED] as const;

/** The keys that are about to change, and their types. */
interface Changing {
  /** If it is one key. */
  readonly key?: Bytes;
  readonly matches: (key: Bytes) => boolean;
  readonly types: readonly string[];
}

export interface SortReader<Breakage> {
  readonly address: string;
  readonly breakage: Breakage;
  readonly calls: number;
  /** A key that it reads, or else its pattern. */
  readonly key: Bytes;
}

interface SeenSort<Breakage> {
  readonly address: string;
  /** What the report is to say of the call. */
  readonly breakage: Breakage;
  readonly pattern: SortPattern;
  /** The key that it sorted last. */
  source: Bytes;
  calls: number;
}

/** Finds the callers whose SORT reads a changing key through a pattern of BY or GET. MONITOR shows only the pattern. */
export class SeenSorts<Breakage> {
  private readonly sorts = new Map<string, SeenSort<Breakage>>();

  constructor(
    private readonly connection: Connection,
    private readonly changing: Changing,
  ) {}

  /** Takes the arguments of a SORT. True if one of its patterns may lead to a changing key. */
  note(address: string, breakage: Breakage, args: Bytes[]): boolean {
    const { key } = this.changing;
    const patterns = sortPatternsIn(args).filter((pattern) => key === undefined || canReach(pattern, key));
    const byId = new Map(patterns.map((pattern) => [JSON.stringify([address, breakage, pattern]), pattern]));
    for (const [id, pattern] of byId) {
      const sort = this.sorts.get(id) ?? { address, breakage, pattern, source: args[0]!, calls: 0 };
      sort.source = args[0]!;
      sort.calls++;
      // Patterns that are in doubt must not crowd out one that evidently reads a changing key.
      const limit = this.evidentKey(pattern) === undefined ? MAX_SORTS : 2 * MAX_SORTS;
      if (this.sorts.size < limit) this.sorts.set(id, sort);
    }
    return patterns.length > 0;
  }

  /**
   * The callers whose sorts read a changing key. `counts` says whether a key of some kind is one of the changing keys.
   */
  async readers(counts: (kind: string) => boolean): Promise<SortReader<Breakage>[]> {
    const found = await fanOutOver([...this.sorts.values()], async (sort) => {
      const { address, breakage, calls } = sort;
      const key = this.evidentKey(sort.pattern) ?? (await this.sampledKey(sort, counts));
      return key === undefined ? [] : [{ address, breakage, calls, key }];
    });
    return found.flat();
  }

  /**
   * The changing key that a pattern is plainly written for, whatever elements are being sorted just now: for example
   * `cart:*->total` when the carts are changing. A bare star fits every key, and so shows nothing.
   */
  private evidentKey({ start, end, reads }: SortPattern): Bytes | undefined {
    const { key, matches, types } = this.changing;
    if (start + end === '' || !types.includes(reads)) return undefined;
    const name = key ?? (`${start}*${end}` as Bytes);
    return matches(name) ? name : undefined;
  }

  /** A changing key that one of the first elements leads to. */
  private async sampledKey(
    { source, pattern }: SeenSort<Breakage>,
    counts: (kind: string) => boolean,
  ): Promise<Bytes | undefined> {
    const { connection, changing } = this;
    const elements = await connection.call<Bytes[]>('SORT_RO', source, ...SAMPLE).catch((error: unknown) => {
      if (isReplyError(error)) return [];
      throw error;
    });
    const keys = elements
      .map((element) => (pattern.start + element + pattern.end) as Bytes)
      .filter(changing.matches);
    const kinds = await fanOutOver(keys, (key) => kindOf(connection, key));
    return keys.find((_, at) => counts(kinds[at]!));
  }
}
