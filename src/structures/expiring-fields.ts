import type { Name } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { toArguments } from './command-arguments';
import { ShardedCollection } from './sharded-collection';

/** Any options, then 'FIELDS', their number and the fields. As in ioredis, the fields may come in one array. */
export type FieldArguments = (Name | readonly Name[])[];

/** The commands on the TTLs of a hash's fields, of Redis 7.4 and Valkey 9 on. Each gives a number for each field. */
export abstract class ExpiringFields extends ShardedCollection {
  hexpire(seconds: number | string, ...args: FieldArguments): Promise<number[]> {
    return this.onFields('HEXPIRE', [seconds, ...args]);
  }

  hpexpire(milliseconds: number | string, ...args: FieldArguments): Promise<number[]> {
    return this.onFields('HPEXPIRE', [milliseconds, ...args]);
  }

  hexpireat(unixSeconds: number | string, ...args: FieldArguments): Promise<number[]> {
    return this.onFields('HEXPIREAT', [unixSeconds, ...args]);
  }

  hpexpireat(unixMilliseconds: number | string, ...args: FieldArguments): Promise<number[]> {
    return this.onFields('HPEXPIREAT', [unixMilliseconds, ...args]);
  }

  hpersist(...args: FieldArguments): Promise<number[]> {
    return this.onFields('HPERSIST', args);
  }

  httl(...args: FieldArguments): Promise<number[]> {
    return this.onFields('HTTL', args);
  }

  hpttl(...args: FieldArguments): Promise<number[]> {
    return this.onFields('HPTTL', args);
  }

  hexpiretime(...args: FieldArguments): Promise<number[]> {
    return this.onFields('HEXPIRETIME', args);
  }

  hpexpiretime(...args: FieldArguments): Promise<number[]> {
    return this.onFields('HPEXPIRETIME', args);
  }

  private onFields(name: Keyword, args: unknown[]): Promise<number[]> {
    return this.call(name, () => toArguments(...args));
  }
}
