import { splitObjects } from 'keyshard';

export default splitObjects({ prefix: 'product', hot: ['price', 'stock'] });
