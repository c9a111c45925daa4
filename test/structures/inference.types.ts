// Type tests: `npm run typecheck` fails if an inference changes, or if an expected error goes away.
import type { Cluster, Redis } from 'ioredis';
import type * as v5 from 'ioredis5';
import { z } from 'zod';
import { BoundedList, json, number, ShardedHash, SplitObject } from '../../src';

type Same<A, B> = (<T>() => T extends A ? 1 : 2) extends <T>() => T extends B ? 1 : 2 ? true : false;
declare function typeOf<Actual>(value: Actual): {
  is<Expected>(...same: Same<Awaited<Actual>, Expected> extends true ? [] : [never]): void;
};
declare const redis: Redis | Cluster | v5.Redis | v5.Cluster;

interface Product {
  title: string;
  price: number;
  stock: number;
  deal?: number | null;
}

export async function hashesAndLists() {
  typeOf(new ShardedHash(redis, 'h').hget('f')).is<string | null>();
  typeOf(new ShardedHash(redis, 'h', { codec: number() }).hmget('f')).is<(number | null)[]>();
  typeOf(new ShardedHash(redis, 'h', { codec: json(z.object({ a: z.number() })) }).hvals()).is<
    { a: number }[]
  >();
  typeOf(new BoundedList(redis, 'l', { max: 1, codec: json<Product>() }).lrange(0, -1)).is<Product[]>();
  // @ts-expect-error an object is not a string
  await new ShardedHash(redis, 'h').hset('f', {});
  // @ts-expect-error a string is not a number
  await new ShardedHash(redis, 'h', { codec: number() }).hset('f', '1');
}

export async function objects() {
  const products = new SplitObject(redis, 'p', {
    codec: json<Product>(),
    hot: ['price', 'stock'],
    parts: { promotion: { fields: ['deal'], ttlMs: 1000 } },
    defaults: { deal: null },
    fields: { price: number() },
  });
  typeOf(products.get(1)).is<Product | null>();
  typeOf(products.getHot(1)).is<Pick<Product, 'price' | 'stock'> | null>();
  typeOf(products.getPart(1, 'promotion')).is<Pick<Product, 'deal'> | null>();
  typeOf(products.getManyHot([1])).is<(Pick<Product, 'price' | 'stock'> | null)[]>();
  typeOf(new SplitObject(redis, 'p', { hot: ['a'] }).getHot(1)).is<Pick<
    Record<string, unknown>,
    'a'
  > | null>();
  await new SplitObject(redis, 'p', { hot: ['a'] }).increment(1, 'a');

  // @ts-expect-error a misspelt hot field
  new SplitObject(redis, 'p', { codec: json<Product>(), hot: ['prise'] });
  // @ts-expect-error a misspelt field of a part
  new SplitObject(redis, 'p', { codec: json<Product>(), parts: { a: { fields: ['titel'] } } });
  // @ts-expect-error a codec of the wrong type
  new SplitObject(redis, 'p', { codec: json<Product>(), hot: ['price'], fields: { title: number() } });
  // @ts-expect-error no such part
  await products.getPart(1, 'basics');
  // @ts-expect-error not a number
  await products.increment(1, 'title');
  // @ts-expect-error no such field
  await products.update(1, { colour: 'red' });
}
