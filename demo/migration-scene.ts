import { isDeepStrictEqual } from 'node:util';
import { BoundedList, json, ShardedHash, SplitObject } from '../src';
import type { Deployment } from '../test/support/deployment';
import { fill } from './online-users';
import { heading, keyshard } from './stage';

interface Product {
  price: number;
  stock: number;
  description: string;
}

export async function migrationScene(deployment: Deployment): Promise<boolean> {
  heading('Run the files in migrations/');
  const { redis } = deployment;
  await Promise.all([fill(redis, 'cart:wholesale', 20_000), fill(redis, 'cart:42', 3)]);
  await redis.lpush('feed', ...Array.from({ length: 50_000 }, (_, index) => `post ${index}`));
  for (let id = 880; id < 890; id++)
    await redis.set(
      `product:${id}`,
      JSON.stringify({ price: 19.9, stock: 5, description: 'x'.repeat(100_000) }),
    );
  await redis.set('product:890', '{"price":1,"supplier":9007199254740993}');

  await keyshard(deployment, 'migrate', 'up', '--yes');
  await keyshard(deployment, 'migrate', 'cleanup', '--yes');

  const found = {
    cart: await new ShardedHash(redis, 'cart:wholesale').hlen(),
    feed: [await redis.llen('feed'), await new BoundedList(redis, 'feed', { max: 100 }).lindex(0)],
    product: await new SplitObject(redis, 'product', {
      codec: json<Product>(),
      hot: ['price', 'stock'],
    }).getHot(888),
  };
  console.log('\nRead back:', found);
  return isDeepStrictEqual(found, {
    cart: 20_000,
    feed: [100, 'post 49999'],
    product: { price: 19.9, stock: 5 },
  });
}
