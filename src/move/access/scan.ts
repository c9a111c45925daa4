import { invalidArgument } from '../../arguments';
import type { Layout } from '../../layout/stored-key';
import { BATCH_ELEMENTS } from '../../redis/batches';
import { type Bytes, NO_BYTES } from '../../redis/bytes';
import type { Arg } from '../../redis/command';
import { Move } from '../protocol/move';
import { withAnswers } from '../protocol/routes';
import { fieldsOf, type ScanReply, ShardWalk, type WalkPosition } from '../protocol/shard-walk';
import type { Collection } from './collection';
import type { Placement } from './placement';

/** A set's members have the empty value. */
export type Element = [field: Bytes, value: Bytes];

const ROUND_TRIPS_PER_PAGE = 8;
const CURSOR = /^(\w+)-(\d{1,6})-(\d{1,20})$/;

export interface ScanOptions {
  cursor?: string;
  match?: Bytes;
  /** Elements per page. Without it, pages start small and grow as far as the values' sizes allow. */
  count?: number;
}

/** A position is good only in the layout that it was taken in. */
function layoutTag(placement: Placement, layout: Layout): string {
  if (placement instanceof Move) return `m${placement.target.id}`;
  return placement.home ? `s${placement.home.id}` : `p${layout.manifest.revision}`;
}

export function elementsOf(items: Bytes[], width: number): Element[] {
  const elements: Element[] = [];
  for (let i = 0; i < items.length; i += width)
    elements.push([items[i]!, width === 2 ? items[i + 1]! : NO_BYTES]);
  return elements;
}

/** The present value of each field, during a move. Fields that are gone are left out. */
export async function resolve(move: Move, fields: Bytes[]): Promise<Element[]> {
  const batches = await withAnswers(move, fields, async (answers) =>
    (await move.read(answers)).flatMap((value, at): Element[] =>
      value === null ? [] : [[answers.fields[at]!, value]],
    ),
  );
  return batches.flat();
}

/**
 * A scan that follows the layout: it starts again whenever that changes, so it may repeat elements but
 * misses none. During a copy it walks the source shards, and then the targets' touched sets.
 */
export class Scan {
  private walk: ShardWalk | undefined;
  private tag: string | undefined;
  private from: WalkPosition | undefined;

  constructor(
    private readonly collection: Collection,
    private readonly options: ScanOptions = {},
  ) {
    const { cursor = '0' } = options;
    if (cursor === '0') return;
    const [, tag, shard, position] = CURSOR.exec(cursor) ?? [];
    if (!tag)
      throw invalidArgument(`A cursor must be '0' or one that an earlier scan of this wrapper returned.`);
    this.tag = tag;
    this.from = { shard: Number(shard), cursor: position as Bytes };
  }

  get isDone(): boolean {
    return this.walk?.isDone ?? false;
  }

  get cursor(): string {
    const { shard, cursor } = this.walk!.position;
    return this.isDone ? '0' : `${this.tag}-${shard}-${cursor}`;
  }

  /** As with SCAN, an empty page is not the end. */
  next(): Promise<Element[]> {
    const { scanWidth } = this.collection.type;
    const wanted = Math.min(this.options.count ?? BATCH_ELEMENTS, BATCH_ELEMENTS);
    return this.collection.runWhole('read', async (placement, layout) => {
      const walk = this.walkFor(placement, layout);
      let items: Bytes[] = [];
      for (let trip = 0; trip < ROUND_TRIPS_PER_PAGE && !walk.isDone && items.length < wanted; trip++) {
        items = items.concat(...(await walk.next(wanted)).map((page) => page.items));
      }
      return placement instanceof Move
        ? resolve(placement, fieldsOf(items, scanWidth))
        : elementsOf(items, scanWidth);
    });
  }

  async *pages(): AsyncGenerator<Element[]> {
    while (!this.isDone) yield await this.next();
  }

  private walkFor(placement: Placement, layout: Layout): ShardWalk {
    const tag = layoutTag(placement, layout);
    if (this.walk && tag === this.tag) return this.walk;
    const from = tag === this.tag ? this.from : undefined;
    this.tag = tag;
    return (this.walk = this.startWalk(placement, from));
  }

  private startWalk(placement: Placement, from: WalkPosition | undefined): ShardWalk {
    const { scan, scanWidth } = this.collection.type;
    const { match, count: firstCount } = this.options;
    const args = (cursor: Bytes, count: number): Arg[] =>
      match === undefined ? [cursor, 'COUNT', count] : [cursor, 'MATCH', match, 'COUNT', count];
    if (!(placement instanceof Move)) {
      const read = (shard: number, cursor: Bytes, count: number): Promise<ScanReply> =>
        placement.send(shard, scan, args(cursor, count));
      return new ShardWalk(placement.count, scanWidth, read, from, firstCount);
    }
    const sources = placement.source.shards;
    const read = async (shard: number, cursor: Bytes, count: number): Promise<ScanReply> => {
      if (shard < sources) return placement.queryFrozen(shard, scan, args(cursor, count));
      const [next, fields] = await placement.queryTarget<ScanReply>(
        shard - sources,
        'TOUCHED',
        'SSCAN',
        args(cursor, count),
      );
      return [next, scanWidth === 1 ? fields : fields.flatMap((field) => [field, NO_BYTES])];
    };
    return new ShardWalk(sources + placement.target.shards, scanWidth, read, from, firstCount);
  }
}
