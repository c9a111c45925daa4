import { carriesFieldTtls } from '../layout/manifest';
import { type CollectionType, SET } from '../protocol/collection-types';
import type { ShardCommand } from '../protocol/lua';
import { DELETED, type MoveReader, type ShardRole } from '../protocol/move-reader';
import { routedBatches } from '../protocol/routes';
import { BATCH_ELEMENTS } from '../redis/batches';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { Arg, Delivery } from '../redis/command';
import type { Connection } from '../redis/connection';
import { fieldsOf, type ScanReply } from '../redis/cursor-walk';
import { fanOut, fanOutOver } from '../redis/fan-out';
import { type Element, fieldOf, type Placement, type Urn } from './placement';
import { randomBelow } from './random';
import { startWalk, withEmptyValues } from './walk';

/** How many random fields are looked up to see whether a key is empty. */
const DRAWN = 4;

/**
 * Reads a moving key as a whole, and never writes. `Moving` adds the calls on fields.
 *
 * Its parts are the source shards, and then the target shards. One side is the *base*, which has every element that the
 * key had before the move: the sources of a copy, and the targets of a revert. The other side is the *overlay*, whose
 * touched fields are those that clients wrote during the copy. So each element is in the base, or is a touched field of
 * the overlay. What is found in either is then looked up as a single field would be.
 *
 * If the move frees its source, then the source is the base, and all of the target is the overlay.
 */
export class MovingParts implements Omit<Placement, 'apply' | 'stage'> {
  readonly isPlain = false;
  readonly shards = undefined;
  readonly connection: Connection;
  readonly type: CollectionType;
  readonly parts: number;
  readonly shrinkingParts: number;
  readonly tag: string;

  constructor(protected readonly reader: MoveReader) {
    this.connection = reader.key.connection;
    this.type = reader.type;
    this.parts = reader.source.shards + reader.target.shards;
    this.shrinkingParts = reader.frees ? reader.source.shards : 0;
    this.tag = `${reader.frees ? 'f' : 'm'}${reader.target.id}`;
  }

  routeOf(field: Bytes): number {
    return this.reader.routeOf(field);
  }

  /**
   * Looks up a few random fields, which nearly always shows that the key is not empty. If none exists, the key's length
   * decides.
   *
   * The exception is the abort of a copy that kept its source, where counting is too costly. There, true means only
   * that none of the random fields exists.
   */
  async isEmpty(): Promise<boolean> {
    const { source, target, frees } = this.reader;
    const ofSource = randomBelow(source.shards);
    const ofTarget = source.shards + randomBelow(target.shards);
    const basePart = this.isBase(ofSource) ? ofSource : ofTarget;
    for (const part of frees ? [ofSource, ofTarget] : [basePart]) {
      const drawn = await this.query<Bytes[]>(part, this.type.random, [DRAWN]);
      if ((await this.lookUp(drawn)).length > 0) return false;
    }
    if (carriesFieldTtls(this.reader.manifest)) return (await this.countByScan(1)) === 0;
    return this.isBaseTheTarget || (await this.length()) === 0;
  }

  /** Counts by a scan if fields have TTLs: `length` subtracts a field twice if it expires at both ends of the move. */
  countElements(): Promise<number> {
    return carriesFieldTtls(this.reader.manifest) ? this.countByScan(Infinity) : this.length();
  }

  length(): Promise<number> {
    return this.reader.length();
  }

  query<Reply>(part: number, command: ShardCommand, args: Arg[]): Promise<Reply> {
    return this.queryPart(part, 'DATA', command, args);
  }

  /** Only the target of a copy is always up to date in what it holds. */
  mayBeStale(part: number): boolean {
    return this.reader.isReverting || this.isSource(part);
  }

  async scan(part: number, args: Arg[], delivery?: Delivery): Promise<ScanReply> {
    const { type } = this;
    if (this.isBase(part) || this.reader.frees) {
      return this.queryPart(part, 'DATA', type.scan, args, delivery);
    }
    const isOnlyFields = args.at(-1) === type.onlyFields;
    const ofSet = isOnlyFields ? args.slice(0, -1) : args;
    const [cursor, fields] = await this.queryPart<ScanReply>(part, 'TOUCHED', 'SSCAN', ofSet, delivery);
    // The values are left empty, since `current` fetches them anyway.
    return [cursor, type.scanWidth === 1 || isOnlyFields ? fields : withEmptyValues(fields)];
  }

  current(items: Bytes[]): Promise<Element[]> {
    return this.lookUp(fieldsOf(items, this.type.scanWidth));
  }

  /** A field that the base has is drawn from there, and any other from the overlay. */
  urns(): Promise<Urn[]> {
    return fanOut(this.parts, (part) => (this.isBase(part) ? this.baseUrn(part) : this.overlayUrn(part)));
  }

  /** Counts the distinct fields that a scan finds, and stops once it has `enough`. */
  private async countByScan(enough: number): Promise<number> {
    const found = new Set<Bytes>();
    const walk = startWalk(this);
    while (!walk.isDone && found.size < enough) {
      const pages = await walk.next(BATCH_ELEMENTS);
      for (const [field] of await this.current(pages.flatMap(({ items }) => items))) found.add(field);
    }
    return found.size;
  }

  private async baseUrn(part: number): Promise<Urn> {
    const size = Number(await this.query(part, this.type.length, []));
    const draw = async (count: number): Promise<Bytes[]> => {
      const drawn = await this.query<Bytes[]>(part, this.type.random, [-count]);
      return (await this.lookUp(drawn)).map(fieldOf);
    };
    return { size, draw };
  }

  private async overlayUrn(part: number): Promise<Urn> {
    const role = this.reader.frees ? 'DATA' : 'TOUCHED';
    const { length, random } = this.reader.frees ? this.type : SET;
    const size = Number(await this.queryPart(part, role, length, []));
    const draw = async (count: number): Promise<Bytes[]> => {
      const drawn = await this.queryPart<Bytes[]>(part, role, random, [-count]);
      const added = await this.inRoutedBatches(drawn, (batch) => this.notInBase(batch));
      return (await this.lookUp(added)).map(fieldOf);
    };
    return { size, draw };
  }

  /** Those of `fields` that the base lacks. They must share a route. */
  private async notInBase(fields: Bytes[]): Promise<Bytes[]> {
    if (this.isBaseTheTarget) {
      const values = await this.reader.readTarget(fields);
      return fields.filter((_, at) => values[at] === null);
    }
    const { answers } = await this.reader.answer(fields);
    return fields.filter((_, at) => answers[at] === NO_BYTES || answers[at] === DELETED);
  }

  /** Those of `fields` that exist, with their values. */
  private lookUp(fields: Bytes[]): Promise<Element[]> {
    return this.inRoutedBatches(fields, async (batch) => {
      const values = await this.reader.read(await this.reader.answer(batch));
      return values.flatMap((value, at): Element[] => (value === null ? [] : [[batch[at]!, value]]));
    });
  }

  private async inRoutedBatches<Item>(
    fields: Bytes[],
    visit: (batch: Bytes[]) => Promise<Item[]>,
  ): Promise<Item[]> {
    const results = await fanOutOver(routedBatches(this.reader, fields), visit);
    return results.flat();
  }

  private queryPart<Reply>(
    part: number,
    role: ShardRole,
    command: ShardCommand,
    args: Arg[],
    delivery?: Delivery,
  ): Promise<Reply> {
    const { reader } = this;
    if (this.isSource(part)) return reader.querySource(part, role, command, args, delivery);
    return reader.queryTarget(part - reader.source.shards, role, command, args, delivery);
  }

  private isSource(part: number): boolean {
    return part < this.reader.source.shards;
  }

  private isBase(part: number): boolean {
    return this.isBaseTheTarget ? !this.isSource(part) : this.isSource(part);
  }

  private get isBaseTheTarget(): boolean {
    return this.reader.isReverting && !this.reader.frees;
  }
}
